"""An ncu that measures nothing, for each process of the job that has no other.

Under ncu, a process that starts CUDA waits until an ncu connects. It could be told not to wait, but then threads that
launch their first kernels at the same time deadlock.
"""

from __future__ import annotations

import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from stepsight.config.settings import Selection
from stepsight.errors import StepsightError
from stepsight.launcher.ncu.commands import Commands
from stepsight.launcher.ncu.measurement import Measurement
from stepsight.launcher.ncu.request import Request
from stepsight.system import processes
from stepsight.system.messages import warn

_NO_LAUNCH = Selection(launch_skip=10**9)
_MAX_ATTEMPTS = 3
_POLL_INTERVAL_S = 0.1


class IdleNcus:
    """The idle ncus of one run. A thread attaches them during `attaching`, and any thread may use `replacing`."""

    def __init__(self, commands: Commands, folder: Path) -> None:
        self._commands = replace(commands, request=Request())
        self._folder = folder
        self._attached: dict[int, Measurement] = {}
        self._skipped: set[int] = set()  # Processes that have the measuring ncu, or have been given up on.
        self._failures: Counter[int] = Counter()
        self._lock = threading.Lock()

    def attaching(self) -> AbstractContextManager[None]:
        """Look for waiting processes during the block."""
        return processes.repeating(self._attach_to_waiting, _POLL_INTERVAL_S)

    def _attach_to_waiting(self) -> None:
        with self._lock:
            for pid in _listening_for_ncu() - self._attached.keys() - self._skipped:
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if psutil.Process() in process.parents():
                        self._attach(process)

    @contextmanager
    def replacing(self, pid: int) -> Iterator[None]:
        """End a process's idle ncu, so that the block can attach one that measures. If that fails, another follows."""
        with self._lock:
            if (idle := self._attached.pop(pid, None)) is not None:
                idle.close(grace_s=0)
            yield
            self._skipped.add(pid)

    def close(self) -> None:
        for idle in list(self._attached.values()):
            idle.close(grace_s=0)

    def _attach(self, process: psutil.Process) -> None:
        try:
            folder = Path(tempfile.mkdtemp(prefix="idle-", dir=self._folder))
            idle = Measurement(self._commands, _NO_LAUNCH, folder / "none.ncu-rep", folder)
            idle.attach(process.pid)
            self._attached[process.pid] = idle
        except (StepsightError, OSError) as error:
            self._failures[process.pid] += 1
            if self._failures[process.pid] == _MAX_ATTEMPTS:
                self._skipped.add(process.pid)
                if process.is_running():
                    warn(f"process {process.pid} may be stuck waiting for ncu. If so, press Ctrl-C. {error}")


def _listening_for_ncu() -> set[int]:
    with suppress(OSError):
        return set(map(int, re.findall(rb"@nv_target_process_(\d+)", Path("/proc/net/unix").read_bytes())))
    return set()
