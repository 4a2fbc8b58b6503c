"""Starting stepsight's helpers and NVIDIA's tools out of reach of the signals that are meant for the job."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

_LOW_PRIORITY_NICE = 10


def start_detached(command: list[str], *, low_priority: bool = False, **options: Any) -> subprocess.Popen[Any]:
    """`Popen` for a process that has to outlive the job, to finish its window. End it with SIGKILL.

    A session of its own is not enough. A scheduler signals every process of a job, and torchrun signals a rank's
    process group, which a new process is still in for a moment. So it starts with those signals blocked, and its own
    children inherit that. With `low_priority`, it and the tools that it starts give way to the job for the CPU.
    """
    if os.name != "posix":
        return subprocess.Popen(command, **options)
    for_the_job = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, for_the_job)  # A handler that was due can raise from this call.
        process = subprocess.Popen(command, start_new_session=True, **options)
        if low_priority or _this_session_has_low_priority():
            _lower_priority(process.pid)
        return process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _lower_priority(pid: int) -> None:
    """Lower a process's priority, and its session's.

    Linux can share the CPU between sessions first: see "autogroup" in sched(7). A process's nice value then counts only
    inside its session, and a new session has the usual priority, whichever session started it.
    """
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, _LOW_PRIORITY_NICE)
        Path(f"/proc/{pid}/autogroup").write_text(str(_LOW_PRIORITY_NICE))


def _this_session_has_low_priority() -> bool:
    try:
        return Path("/proc/self/autogroup").read_text().endswith(f" nice {_LOW_PRIORITY_NICE}\n")
    except OSError:
        return False
