"""Choosing the back end. CUPTI takes one subscriber at a time, so whoever is already attached decides."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable

from stepsight.capture import device
from stepsight.capture.backend import Backend
from stepsight.capture.external import (
    FORKED_UNDER_NSYS,
    ExternalBackend,
    tool_attached,
)
from stepsight.capture.host_clock import HostClockBackend
from stepsight.capture.ncu.backend import NcuBackend
from stepsight.capture.nsys.backend import NsysBackend, NsysSession
from stepsight.capture.nsys.ranks import SharedNsysBackend
from stepsight.capture.torch.backend import TorchBackend
from stepsight.capture.torch.state import FORKED_IN_WINDOW, Inherited, torch_profiler_in_use
from stepsight.capture.torch.threaded import ThreadedTorchBackend
from stepsight.config.launch import Launch
from stepsight.config.settings import Selection, Settings
from stepsight.system.messages import Warner

NO_CUDA_YET = (
    "The job had not started CUDA, so only CPU times were recorded: starting it would keep processes that are forked "
    "later from using a GPU. If the job does use a GPU, raise skip."
)
_COMMANDS = {
    "nsys": "stepsight run --",
    "ncu": "stepsight run --tool ncu --",
}


def choose_backend(
    launch: Launch,
    settings: Settings,
    warner: Warner,
    *,
    give_way: Callable[[], None],
    torch_reserved: bool,
    threads: bool,
    many_ranks: bool,
) -> Backend:
    """`give_way` must close the window at once: it is called when the job starts a torch profiler of its own.

    `threads` says that the steps run on other threads than this one, and `many_ranks` that other ranks record too.
    """
    selection, max_memory_gb = settings.selection, settings.max_memory_gb
    if launch.nsys and launch.folder:
        session = NsysSession(launch.nsys.program, launch.nsys.session, launch.folder, launch.nsys.environment)
        nsys_backend = SharedNsysBackend if many_ranks else NsysBackend
        return nsys_backend(session, warner, max_memory_gb)
    if launch.ncu_socket:
        return NcuBackend(selection, launch.ncu_socket, makes_file=not launch.launcher_reports)
    if tool_attached(launch):
        if selection != Selection():
            warner.warn(
                "launch_skip, launch_count and kernel have no effect on a profiler that you started. Give it its own "
                "flags."
            )
        return ExternalBackend(warner)
    if launch.forked_under_nsys:
        warner.warn(FORKED_UNDER_NSYS)
        if "torch" not in sys.modules:
            return HostClockBackend("The job has not loaded torch, so its GPU work was not recorded.")
    if "torch" not in sys.modules:
        return HostClockBackend("The job has not loaded torch; use `stepsight run` to see its GPU work.")
    if Inherited.is_unstoppable:
        return HostClockBackend(FORKED_IN_WINDOW)
    if device.driver_is_unstarted():
        return HostClockBackend(NO_CUDA_YET)
    if Inherited.discard is not None:
        Inherited.discard()
    if torch_reserved or torch_profiler_in_use():
        why = "The job runs a torch profiler of its own, and only one can run at a time, so GPU work was not recorded."
        warner.warn(why)
        return HostClockBackend(why)
    torch_backend = ThreadedTorchBackend if threads else TorchBackend
    return torch_backend(give_way, max_memory_gb)


def advise_on_tool(launch: Launch, tool: str | None, warner: Warner) -> None:
    if tool in _COMMANDS and not tool_attached(launch) and not launch.forked_under_nsys:
        command = f"{_COMMANDS[tool]} {shlex.join(sys.orig_argv)}"
        warner.warn(f"{tool} has to start the job, so torch.profiler records instead. For {tool}, run:\n  {command}")
