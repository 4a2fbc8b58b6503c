"""Stopping CUPTI, CUDA's tracing library, and detaching it once torch's profiler has stopped.

torch leaves it attached, and it then slows every CUDA call for the rest of the job. Detaching frees what those calls
use, so a thread that is inside one can crash the process. It is done only while no other thread can run.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from stepsight.capture import device
from stepsight.capture.torch.other_threads import call_alone
from stepsight.errors import StepsightError
from stepsight.system import versions
from stepsight.system.polling import wait_until

VARIABLE = "TEARDOWN_CUPTI"
TEARDOWN_TIMEOUT_S = 2
LINGERS = (
    "The unprofiled time was measured after an earlier window, whose tracing stays attached and slows each launch."
)
_SAFE_WITH_GRAPHS = [12, 6]  # With an older CUDA, attaching again can crash even a job of one thread.
_GRAPH_CALLS = (b'"cudaGraph', b'"cuGraph', b"StreamBeginCapture", b"StreamEndCapture")
_MAX_NAMES = 5
_FORCED_FLUSH = 1  # CUPTI_ACTIVITY_FLAG_FLUSH_FORCED
_TRACED_KINDS = (1, 2, 4, 5, 10, 39)  # Copies, memsets, driver calls, runtime calls, kernels, and links to operators.


class Cupti:
    """What this process knows of CUPTI, from one window to the next."""

    attached: ClassVar[bool] = False  # By an earlier window, of either tool.
    saw_graphs: ClassVar[bool] = False


def stays_attached_note(reason: str) -> str:
    return f"CUDA's tracing library stays attached, which slows a launch-bound job from here on: {reason}."


def detach(cuda_version: str, trace: Path) -> str | None:
    """Call on the job's thread, once the profiler has stopped. Where CUPTI has to stay, return the reason."""
    if VARIABLE in os.environ:
        return f"{VARIABLE} is set, which leaves detaching to torch"
    version = versions.numbers(cuda_version)
    if sys.platform != "linux" or version < _SAFE_WITH_GRAPHS:
        return "detaching it needs Linux, and CUDA 12.6 or later"
    if Cupti.saw_graphs or _holds_graphs(trace):
        Cupti.saw_graphs = True
        return "the job uses CUDA graphs"
    if (library := _library(version[0], ctypes.PyDLL)) is None:
        return "this build of torch has its own copy of it"
    _check(library.cuptiActivityFlushAll(_FORCED_FLUSH))
    if threads := call_alone(lambda: _check(library.cuptiFinalize()), prepare=device.synchronize):
        return f"detaching it is unsafe beside threads that could call CUDA ({', '.join(threads[:_MAX_NAMES])})"
    Cupti.attached = False
    return None


def stop_tracing(cuda_version: str) -> None:
    """Have CUPTI make no more records. Any thread may call this, in the middle of a step.

    torch's own way synchronizes the GPU, which there could break a graph's capture or wait for ever on a collective.
    """
    if (version := versions.numbers(cuda_version)) and (library := _library(version[0], ctypes.CDLL)):
        for kind in _TRACED_KINDS:
            library.cuptiActivityDisable(kind)


def _library(major_version: int, kind: type[ctypes.CDLL]) -> ctypes.CDLL | None:
    """The copy that torch has loaded. Calls through a PyDLL keep the GIL."""
    with suppress(OSError, AttributeError):
        return kind(f"libcupti.so.{major_version}", os.RTLD_NOLOAD)
    return None


def _check(status: int) -> None:
    if status:
        raise StepsightError(f"CUPTI gave error {status}.")


@contextmanager
def finishing_teardown() -> Iterator[None]:
    """Put this around a profiler's stop. With TEARDOWN_CUPTI=1, torch starts a thread that detaches at the next call.

    Left waiting, that thread would cut off the next profiler's trace, or hang the process's exit.
    """
    if os.environ.get(VARIABLE) != "1" or sys.platform != "linux" or not device.in_use():
        yield
        return
    before = _native_threads()
    try:
        yield
    finally:
        started = _native_threads() - before

        def has_ended() -> bool:
            if not started & _native_threads():
                return True
            device.capturing_graph()  # Any call does, and this one disturbs nothing.
            return False

        with suppress(RuntimeError), device.on_job_gpu():  # After a CUDA fault, every call raises.
            wait_until(has_ended, TEARDOWN_TIMEOUT_S, interval_s=0.001)
            Cupti.attached = bool(started & _native_threads())


def _holds_graphs(trace: Path) -> bool:
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return any(text.find(call) >= 0 for call in _GRAPH_CALLS)


def _native_threads() -> set[int]:
    """Those that Python didn't start."""
    return set(map(int, os.listdir("/proc/self/task"))) - {thread.native_id for thread in threading.enumerate()}
