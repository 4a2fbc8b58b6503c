"""Linux process chores for the launcher."""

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
    """nsys daemonizes its agent. In a container with no init, only an adopter can clear it away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def keep_status(tool: subprocess.Popen[bytes]) -> None:
    """Popen takes a child that `reap` has collected for one that succeeded."""
    _tools[tool.pid] = tool


def reap() -> dict[int, int]:
    """Collect every child that has ended, and give their exit codes."""
    ended = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
            if tool := _tools.pop(found[0], None):
                tool.returncode = ended[found[0]]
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
def repeating(look: Callable[[], None], every_s: float) -> Iterator[None]:
    """Call `look` on a thread during the block. A call that is under way at its end gets a second to finish."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(every_s):
            look()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(1)


def end_group(leader: subprocess.Popen[bytes], patience_s: float) -> None:
    """Let a tool end, or kill it along with its helpers. `ncu` is a shell script around the real one."""
    if not wait_until(lambda: leader.poll() is not None, patience_s):
        kill_group(leader)


def inheritable_files() -> list[int]:
    """The standard streams, and whatever else the shell or scheduler opened for the job."""
    files = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with suppress(OSError):
            if os.get_inheritable(fd):
                files.append(fd)
    return files
