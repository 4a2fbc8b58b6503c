"""Noticing that the ncu which launched the job has died or hung.

Under ncu, every fork, spawn and wait of the job asks that ncu for an answer, and waits with no time limit. So the job
can't go on without it, and `run_job` ends the run.
"""

from __future__ import annotations

import os
import re
import select
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from stepsight.launcher.job import ToolLost
from stepsight.launcher.ncu import measurement
from stepsight.launcher.ncu.window_server import WindowServer
from stepsight.launcher.running import POLL_INTERVAL_S
from stepsight.readers.ncu import log
from stepsight.system import processes


class NcuMonitor:
    """Watches the launching ncu during one run of the job. Only the launcher's main thread uses it.

    Args:
        supervisor: The pid of the supervisor that ncu launched.
        session: The id of ncu's session.
        windows: The server that knows whether a window is open.
        direct: The measurement, where the launching ncu makes it too.
    """

    def __init__(
        self, supervisor: int, session: int, windows: WindowServer, direct: measurement.Measurement | None
    ) -> None:
        self._windows, self._direct = windows, direct
        self._supervisor: list[psutil.Process] = []
        self._ncu: list[psutil.Process] = []  # Its shell script, itself and its helper.
        with suppress(psutil.Error, OSError):
            self._supervisor = [psutil.Process(supervisor)]
            self._ncu = [each for each in self._supervisor[0].parents() if os.getsid(each.pid) == session]
        self._pipes = _pipe_folder(supervisor)
        self._output = ""
        self._silent_s = 0.0  # Counted in polls, since the clock runs on while a scheduler suspends every process.

    def check(self) -> None:
        """Call every POLL_INTERVAL_S. If ncu has died or hung, kill what is left of it, and raise ToolLost."""
        states = {processes.state(each) for each in self._ncu}
        previous_output = self._output
        self._output = self._direct.output() if self._direct else ""
        if self._output == previous_output and ("stopped" in states or self._job_is_waiting()):
            self._silent_s += POLL_INTERVAL_S
        else:
            self._silent_s = 0
        if "gone" in states:
            cause = "the ncu that launched the job has died."
        elif self._silent_s > measurement.SILENCE_S:
            cause = f"the ncu that launched the job did nothing for {measurement.SILENCE_S} s."
        else:
            return
        if error := log.explain(self._output):
            cause += f" Its log says why: {error}"
        self._windows.job_reports = False  # The job could not start its analysis process.
        for process in self._ncu + self._supervisor:
            with suppress(psutil.Error):
                process.kill()
        raise ToolLost(cause)

    def remove_pipes(self) -> None:
        """Call once ncu has ended. It removes them itself, unless it is killed."""
        if self._pipes is not None:
            shutil.rmtree(self._pipes, ignore_errors=True)

    def _job_is_waiting(self) -> bool:
        direct = self._direct
        if direct is not None and (direct.is_mid_launch() or (self._windows.is_open and not direct.is_full())):
            return True
        return self._pipes is not None and any(map(_has_unread_data, self._pipes.glob("*-ownerReadingStream")))


def _pipe_folder(pid: int) -> Path | None:
    """The folder of the named pipes through which ncu follows this process and its children."""
    with suppress(OSError):
        environment = Path(f"/proc/{pid}/environ").read_bytes()
        if found := re.search(rb"\ntree-tracker-id: [\"']?([^\n\0]*/NVIDIA-treetracker-\w+)", environment):
            return Path(os.fsdecode(found[1]))
    return None


def _has_unread_data(pipe: Path) -> bool:
    with suppress(OSError), open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as opened:
        return bool(select.select([opened], [], [], 0)[0])
    return False
