"""Recorded windows on their way to a summary: a worker process analyses each, and the job's process logs it."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepsight.capture.backend import Recorded
from stepsight.errors import StepsightError
from stepsight.messages import Warner, say
from stepsight.settings import CAP_VARIABLE, STEPS_VARIABLE, Settings, launch_details
from stepsight.summary import SUMMARY_FILE, Summary, window_files
from stepsight.tools import helper_environment, start_helper
from stepsight.trackers import Tracker

ANALYSIS_TIMEOUT_S = 180
HURRIED_WAIT_S = 20  # For the analysis, when the job has been told to stop.
MAX_WORKERS = 4


class _Analysis:
    def __init__(self, recorded: Recorded, max_disk_gb: float | None) -> None:
        self.recorded = recorded
        self.deadline = time.monotonic() + ANALYSIS_TIMEOUT_S
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `result` closes it
        env = helper_environment()
        env[CAP_VARIABLE] = json.dumps(max_disk_gb)
        if recorded.nsys is not None:
            env["STEPSIGHT_NSYS"] = recorded.nsys
        env[STEPS_VARIABLE] = json.dumps(recorded.steps)
        written = recorded.writer and recorded.writer.stdout
        arguments = [str(recorded.raw or recorded.file), str(recorded.file), *recorded.notes]
        self.worker = start_helper(
            "stepsight.worker",
            *arguments,
            env=env,
            cwd=recorded.file.parent,
            stdin=written or subprocess.DEVNULL,
            stderr=self._errors,
        )
        if written:
            written.close()

    def result(self) -> Summary:
        """Call once the worker has ended or its deadline has passed."""
        late = self.worker.poll() is None
        for process in (self.worker, self.recorded.writer):
            if process is not None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if late else 5)
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        with self._errors as errors:
            errors.seek(0)
            complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        file = self.recorded.file
        if file.with_name(SUMMARY_FILE).exists():
            return Summary.load(file.with_name(SUMMARY_FILE))
        ending = f"took over {ANALYSIS_TIMEOUT_S} s" if late else f"ended with status {self.worker.returncode}"
        again = f" To try again: stepsight summarize {shlex.quote(str(file))}" if file.exists() else ""
        raise StepsightError((complaint or f"The analysis {ending}.") + again)


def show(summary: Summary, folder: Path) -> None:
    say(f"{summary!r}\n\n  Saved in {folder}")


class Results:
    def __init__(
        self,
        find_trackers: Callable[[], list[Tracker]],
        settings: Settings,
        warner: Warner,
        on_summary: Callable[[Summary], None] = lambda summary: None,
    ) -> None:
        self._on_summary = on_summary
        self._max_disk_gb = settings.max_disk_gb
        self.summaries: list[Summary] = []
        self.pending: deque[_Analysis] = deque()
        self._find_trackers = find_trackers
        self._upload_raw = settings.upload_raw
        self._warner = warner

    def submit(self, recorded: Recorded) -> None:
        while len(self.pending) >= MAX_WORKERS:
            self._deliver_next(ANALYSIS_TIMEOUT_S)
        self.pending.append(_Analysis(recorded, self._max_disk_gb))

    def deliver(self, patience_s: float = 0) -> bool:
        """Show and log the finished windows, in order, and say whether there were any."""
        until, before = time.monotonic() + patience_s, len(self.pending)
        while self.pending and self._deliver_next(until - time.monotonic()):
            pass
        return len(self.pending) < before

    def _deliver_next(self, patience_s: float) -> bool:
        analysis = self.pending[0]
        if patience_s > 0:
            with suppress(subprocess.TimeoutExpired):
                analysis.worker.wait(min(patience_s, analysis.deadline - time.monotonic()))
        if analysis.worker.poll() is None and time.monotonic() < analysis.deadline:
            return False
        self.pending.popleft()
        with self._warner.attempt("summarize a window"):
            summary = analysis.result()
            folder = analysis.recorded.file.parent
            if not launch_details().get("launcher_reports"):
                show(summary, folder)
            self.summaries.append(summary)
            self._on_summary(summary)
            files = window_files(summary, folder, self._upload_raw)
            for tracker in self._find_trackers():
                with self._warner.attempt(f"log a window to {tracker}"):
                    tracker.log(summary, files)
        return True
