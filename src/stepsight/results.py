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
from typing import Any

import msgspec
from msgspec import Struct

from stepsight.capture.backend import Recorded
from stepsight.errors import StepsightError
from stepsight.messages import Warner, say
from stepsight.rank_folders import ANALYSING, HURRY
from stepsight.settings import CAP_VARIABLE, STEPS_VARIABLE, Settings, launch_details
from stepsight.summary import SUMMARY_FILE, Summary, window_files
from stepsight.tools import helper_environment, start_helper
from stepsight.trackers import Tracker

ANALYSIS_TIMEOUT_S = 180
HURRIED_WAIT_S = 20  # For the analysis, when the job has been told to stop.
MAX_WORKERS = 4


class Gathering(Struct):
    """What rank zero waits for."""

    ranks: list[int]
    absent: list[int]  # Missing from the last window, and so not waited for.
    wait_s: float


class _Task:
    """A process that leaves a summary in `folder`."""

    is_part = False  # Of a window of several ranks. Only the merged summary is shown and logged.
    _writer: subprocess.Popen[bytes] | None = None

    def __init__(self, source: Path, folder: Path, module: str, *arguments: str, **options: Any) -> None:
        """`source` is what `stepsight summarize` would take to do the same."""
        self._source, self.folder = source, folder
        self.deadline = time.monotonic() + ANALYSIS_TIMEOUT_S
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `result` closes it
        self.worker = start_helper(module, *arguments, cwd=folder, stderr=self._errors, **options)

    def hurry(self) -> None:
        pass

    def result(self) -> Summary:
        """Call once the worker has ended or its deadline has passed."""
        late = self.worker.poll() is None
        for process in (self.worker, self._writer):
            if process is not None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if late else 5)
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        with self._errors as errors:
            errors.seek(0)
            complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        for sign in (ANALYSING, HURRY):
            (self.folder / sign).unlink(missing_ok=True)
        if (self.folder / SUMMARY_FILE).exists():
            return Summary.load(self.folder / SUMMARY_FILE)
        ending = f"took over {ANALYSIS_TIMEOUT_S} s" if late else f"ended with status {self.worker.returncode}"
        again = f" To try again: stepsight summarize {shlex.quote(str(self._source))}" * self._source.exists()
        raise StepsightError((complaint or f"The analysis {ending}.") + again)


class _Analysis(_Task):
    def __init__(self, recorded: Recorded, max_disk_gb: float | None, is_part: bool) -> None:
        self._writer, self.is_part, file = recorded.writer, is_part, recorded.file
        env = helper_environment()
        env[CAP_VARIABLE] = json.dumps(max_disk_gb)
        if recorded.nsys is not None:
            env["STEPSIGHT_NSYS"] = recorded.nsys
        env[STEPS_VARIABLE] = json.dumps(recorded.steps)
        written = recorded.writer and recorded.writer.stdout
        if is_part:
            file.with_name(ANALYSING).touch()
        arguments = [str(recorded.raw or file), str(file), *recorded.notes]
        super().__init__(
            file, file.parent, "stepsight.worker", *arguments, env=env, stdin=written or subprocess.DEVNULL
        )
        if written:
            written.close()


class _Merge(_Task):
    def __init__(self, window: Path, wanted: Gathering) -> None:
        with tempfile.TemporaryFile() as order:
            order.write(msgspec.json.encode(wanted))
            order.seek(0)
            super().__init__(window, window, "stepsight.gather", str(window), env=helper_environment(), stdin=order)

    def hurry(self) -> None:
        if self.worker.poll() is None:
            with suppress(OSError):
                (self.folder / HURRY).touch()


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
        self.pending: deque[_Task] = deque()
        self._find_trackers = find_trackers
        self._upload_raw = settings.upload_raw
        self._warner = warner
        self._rank_wait_s = settings.rank_wait_s
        self._absent: list[int] = []

    def submit(self, recorded: Recorded, is_part: bool = False) -> None:
        """`is_part` says that rank zero will merge this window with the other ranks'."""
        self._make_room()
        self.pending.append(_Analysis(recorded, self._max_disk_gb, is_part))

    def gather(self, window: Path, ranks: list[int]) -> None:
        """Merge what these ranks leave in a window's folder."""
        self._make_room()
        self.pending.append(_Merge(window, Gathering(ranks, self._absent, self._rank_wait_s)))

    def hurry(self) -> None:
        """Wait only briefly for ranks that show no sign of life."""
        for task in self.pending:
            task.hurry()

    def _make_room(self) -> None:
        while len(self.pending) >= MAX_WORKERS:
            self.pending[0].hurry()
            self._deliver_next(ANALYSIS_TIMEOUT_S)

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
            summary, folder = analysis.result(), analysis.folder
            if analysis.is_part:
                return True
            if isinstance(analysis, _Merge) and summary.ranks:
                self._absent = summary.ranks.missing
            if not launch_details().get("launcher_reports"):
                show(summary, folder)
            self.summaries.append(summary)
            self._on_summary(summary)
            files = window_files(summary, folder, self._upload_raw)
            for tracker in self._find_trackers():
                with self._warner.attempt(f"log a window to {tracker}"):
                    tracker.log(summary, files)
        return True
