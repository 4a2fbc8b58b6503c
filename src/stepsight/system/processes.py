"""Finding, signalling and reaping the launcher's processes. It needs Linux, and loads psutil."""

from __future__ import annotations

import ctypes
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import psutil

from stepsight.system.polling import wait_until
from stepsight.system.tools import kill_group
from stepsight.system.watchdog import processes_with

_PR_SET_CHILD_SUBREAPER = 36

_tools: dict[int, subprocess.Popen[bytes]] = {}


def adopt_orphans(adopt: bool) -> None:
    """Become a subreaper, or stop being one. nsys daemonizes its agent, and a container may have no init to reap it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def track_exit_code(tool: subprocess.Popen[bytes]) -> None:
    """Have `reap` set this tool's `returncode`. Popen would report 0 for a child that something else has reaped."""
    _tools[tool.pid] = tool


def reap() -> dict[int, int]:
    """Collect every child that has ended, and give their exit codes."""
    ended = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            ended[pid] = os.waitstatus_to_exitcode(status)
            if tool := _tools.pop(pid, None):
                tool.returncode = ended[pid]
    return ended


def with_argument(text: str) -> list[int]:
    """The live processes with an argument that ends in this text."""
    return sorted(processes_with("cmdline", f"{text}\0"))


def state(process: psutil.Process) -> Literal["alive", "stopped", "gone"]:
    with suppress(psutil.Error):
        if (status := process.status()) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return "stopped" if status == psutil.STATUS_STOPPED else "alive"
    return "gone"


def send(pid: int, number: int) -> bool:
    """Signal a process, or with a negative pid its group, and say whether it was there."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exists(pid: int) -> bool:
    """Whether a process is still there, or with a negative pid its group. Children that have ended are reaped first."""
    reap()
    return send(pid, 0)


@contextmanager
def repeating(action: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `action` on a thread during the block. A call that is under way at its end gets a second to finish."""
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.wait(interval_s):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(1)


def end_group(leader: subprocess.Popen[bytes], grace_s: float) -> None:
    """Give a tool `grace_s` to end, then kill its whole group. `ncu` is a shell script around the real one."""
    if not wait_until(lambda: leader.poll() is not None, grace_s):
        kill_group(leader)


def inheritable_files() -> list[int]:
    """The standard streams, and whatever else the shell or scheduler opened for the job."""
    files = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with suppress(OSError):
            if os.get_inheritable(fd):
                files.append(fd)
    return files
