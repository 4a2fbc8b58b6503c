"""Recorded windows on their way to a summary: a worker process analyses each, and the job's process logs it."""

from __future__ import annotations

import json
import shlex
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stepsight.capture.backend import Recorded
from stepsight.capture.files import remove_fragments, remove_if_empty
from stepsight.config.settings import Settings
from stepsight.errors import StepsightError, describe
from stepsight.report.summary import Summary
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.rank_folders import ANALYSING, HURRY
from stepsight.summary.retention import hold_captures, releasing
from stepsight.system.messages import Warner, debug, say
from stepsight.system.tools import helper_environment, kill_group, start_helper, tool_environment
from stepsight.system.watchdog import WATCHED, Watchdog

ANALYSIS_TIMEOUT_S = 180
HURRIED_WAIT_S = 20  # For the analysis, when the job has been told to stop.
MAX_WORKERS = 4
CAP_VARIABLE = "STEPSIGHT_MAX_DISK_GB"  # JSON for the analysis process.
STEPS_VARIABLE = "STEPSIGHT_STEPS"  # JSON for the analysis process: the steps of an ncu window.


class Gathering(Struct):
    """What rank zero waits for."""

    ranks: list[int]
    absent: list[int]  # Missing from the last window, and so not waited for.
    wait_s: float


class _Task:
    """A process that leaves a summary in `folder`."""

    is_part = False  # Of a window of several ranks. Only the merged summary is shown and logged.
    late = False
    hold: Path | None = None  # On its window's captures, until the trackers have them.
    _writer: subprocess.Popen[bytes] | None = None

    def __init__(
        self, source: Path, folder: Path, module: str, *arguments: str, env: dict[str, str], stdin: Any
    ) -> None:
        """`source` is what `stepsight summarize` would take to do the same."""
        self._source, self.folder = source, folder
        self.deadline = time.monotonic() + ANALYSIS_TIMEOUT_S
        try:
            with ExitStack() as undo:
                self._errors = undo.enter_context(tempfile.TemporaryFile())
                # The time limit has to hold when the job is busy, or gone.
                self._watchdog = watchdog = Watchdog(tool_environment(), ANALYSIS_TIMEOUT_S)
                undo.callback(watchdog.finish)
                env = env | dict.fromkeys((WATCHED, "TMPDIR"), str(watchdog.folder))
                streams = {"stdin": stdin, "stdout": watchdog.keepalive, "stderr": self._errors}
                with watchdog.keepalive:
                    self.worker = start_helper(module, *arguments, cwd=watchdog.folder, env=env, **streams)
                undo.pop_all()
        except OSError as error:
            raise StepsightError(f"The analysis could not start ({describe(error)}).{_retry_hint(source)}") from None

    def hurry(self) -> None:
        pass

    def result(self) -> Summary:
        """Call once the worker has ended or its deadline has passed."""
        running = self.worker.poll() is None
        kill_group(self.worker)
        self._watchdog.finish()
        self.late = running or self._watchdog.ran_out_of_time
        if self._writer is not None and self._writer.poll() is None and self.late:
            kill_group(self._writer)
        with self._errors as errors:
            errors.seek(0)
            output = errors.read().decode(errors="replace").strip()
        if output:
            debug(f"the analysis process said:\n{output}")
        complaint = output.rpartition("\n")[2]
        for marker in (ANALYSING, HURRY):
            with suppress(OSError):
                (self.folder / marker).unlink()
        if (self.folder / SUMMARY_FILE).exists():
            return Summary.load(self.folder / SUMMARY_FILE)
        remove_fragments(self.folder)
        if self._writer is None:  # Or else the launcher tries again.
            remove_if_empty(self.folder)
        ending = f"took over {ANALYSIS_TIMEOUT_S} s" if self.late else f"ended with status {self.worker.returncode}"
        if self.worker.returncode == -signal.SIGKILL and not self.late:
            ending = f"was killed, as happens when memory runs out, and {ending}"
        raise StepsightError((complaint or f"The analysis {ending}.") + _retry_hint(self._source))


def _retry_hint(source: Path) -> str:
    return f" To try again: stepsight summarize {shlex.quote(str(source))}" if source.exists() else ""


class _Analysis(_Task):
    """Runs worker.py on one capture."""

    def __init__(self, recorded: Recorded, max_disk_gb: float | None, is_part: bool) -> None:
        self._writer, self.is_part, file = recorded.writer, is_part, recorded.file
        env = helper_environment()
        env[CAP_VARIABLE] = json.dumps(max_disk_gb)
        if recorded.nsys is not None:
            env["STEPSIGHT_NSYS"] = recorded.nsys
        env[STEPS_VARIABLE] = json.dumps(recorded.steps)
        written = recorded.writer.stdout if recorded.writer else None
        arguments = [str(recorded.raw or file), str(file), *recorded.notes]
        if is_part:
            file.with_name(ANALYSING).touch()
        try:
            super().__init__(
                file, file.parent, "stepsight.session.worker", *arguments, env=env, stdin=written or subprocess.DEVNULL
            )
        except StepsightError:
            file.with_name(ANALYSING).unlink(missing_ok=True)
            raise
        if written:
            written.close()


class _Merge(_Task):
    """Runs gather.py, which merges the ranks' summaries of one window."""

    def __init__(self, window: Path, wanted: Gathering) -> None:
        with tempfile.TemporaryFile() as order:
            order.write(msgspec.json.encode(wanted))
            order.seek(0)
            super().__init__(
                window, window, "stepsight.session.gather", str(window), env=helper_environment(), stdin=order
            )

    def hurry(self) -> None:
        if self.worker.poll() is None:
            with suppress(OSError):
                (self.folder / HURRY).touch()


def show(summary: Summary, folder: Path) -> None:
    say(f"{summary!r}\n\n  Saved in {folder}")


class Results:
    """The queue of windows that are being analysed. `deliver` passes each summary and its folder to `on_summary`."""

    def __init__(self, settings: Settings, warner: Warner, on_summary: Callable[[Summary, Path], None]) -> None:
        self.pending: deque[_Task] = deque()
        self._settings, self._warner, self._on_summary = settings, warner, on_summary
        self._absent_ranks: list[int] = []
        self._stuck = False  # Whether the latest analysis ran out of time.

    def submit(self, recorded: Recorded, is_part: bool = False) -> int:
        """Start a worker, and return its pid. `is_part` says that rank zero will merge this window with others."""
        self._make_room()
        self._add(analysis := _Analysis(recorded, self._settings.max_disk_gb, is_part))
        return analysis.worker.pid

    def gather(self, window: Path, ranks: list[int]) -> None:
        """Merge what these ranks leave in a window's folder."""
        self._make_room()
        self._add(_Merge(window, Gathering(ranks, self._absent_ranks, self._settings.rank_wait_s)))

    def hurry(self) -> None:
        """Wait only briefly for ranks that show no sign of life."""
        for task in self.pending:
            task.hurry()

    def _add(self, task: _Task) -> None:
        self.pending.append(task)
        if self._settings.upload_raw:
            task.hold = hold_captures(task.folder)

    def _make_room(self) -> None:
        """Workers that hang hold up the job once, and not at every few windows."""
        while len(self.pending) >= MAX_WORKERS:
            self.pending[0].hurry()
            if not self._deliver_next(0 if self._stuck else ANALYSIS_TIMEOUT_S) and self._stuck:
                raise StepsightError("earlier analyses are stuck, so this window's capture is kept without a summary.")

    def deliver(self, timeout_s: float = 0) -> bool:
        """Pass on the finished windows, in order, and say whether there were any."""
        until, before = time.monotonic() + timeout_s, len(self.pending)
        while self.pending and self._deliver_next(until - time.monotonic()):
            pass
        return len(self.pending) < before

    def _deliver_next(self, timeout_s: float) -> bool:
        analysis = self.pending[0]
        if timeout_s > 0:
            with suppress(subprocess.TimeoutExpired):
                analysis.worker.wait(min(timeout_s, analysis.deadline - time.monotonic()))
        if analysis.worker.poll() is None and time.monotonic() < analysis.deadline:
            return False
        self.pending.popleft()
        with self._warner.attempt("summarize a window"), releasing(analysis.hold):
            try:
                summary, folder = analysis.result(), analysis.folder
            finally:
                self._stuck = analysis.late
            if analysis.is_part:
                return True
            if isinstance(analysis, _Merge) and summary.ranks:
                self._absent_ranks = summary.ranks.missing
            self._on_summary(summary, folder)
        return True
