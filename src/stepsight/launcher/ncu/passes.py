"""The runs of a job under ncu that `--deep` makes after nsys's, and what they add to its summary.

Sections take dozens of replays of each launch, and ncu saves and restores the job's memory around those. That is too
slow for the hundreds of launches that cover a real model. So a survey measures those with counters that need no
replay, and another run gives the top kernels their sections.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from stepsight.analysis import conclude
from stepsight.analysis.merge import merge_counters
from stepsight.analysis.selection import choose_launches, choose_top_launches
from stepsight.analysis.steps import find_scope
from stepsight.capture.files import copy_report
from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.config.settings import Selection
from stepsight.errors import StepsightError, describe
from stepsight.launcher.job import Ending, Job
from stepsight.launcher.ncu.commands import Commands
from stepsight.launcher.ncu.run import run_under_ncu
from stepsight.readers import read
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.ncu.report import read_report
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.system.messages import log_failure, say, warn

SURVEY_FILE = "survey.ncu-rep"
SURVEY_LAUNCHES = 400  # ResNet-50 needs about 370, at 30 to 130 ms each.
TOP_LAUNCHES = 12  # At 1 to 2 s each.
MAX_LAUNCHES_WITHOUT_SURVEY = 60

_NOTHING_ADDED = "ncu added nothing to this summary"


@dataclass(frozen=True)
class Pass:
    """One run of the job under ncu."""

    commands: Commands
    launch_limit: int
    file: str
    purpose: str
    top_kernels_only: bool = False


def plan_passes(commands: Commands, job: Job) -> list[Pass]:
    """The plan follows from the command alone, so that other machines' launchers know how often to run their ranks."""
    limit = job.flags.get("launch_count") or commands.reduced_launch_count or SURVEY_LAUNCHES
    if limit <= MAX_LAUNCHES_WITHOUT_SURVEY:
        return [Pass(commands, limit, REPORT_FILE, "measures the main kernels")]
    return [
        Pass(commands.for_survey(), limit, SURVEY_FILE, "surveys the kernels"),
        Pass(commands, TOP_LAUNCHES, REPORT_FILE, "measures the top kernels in full", top_kernels_only=True),
    ]


class NcuPasses:
    """Adds ncu's figures to the summary of nsys's pass, or else notes on why there are none. Call `run` once."""

    def __init__(self, passes: list[Pass], job: Job, summary: Summary, folder: Path) -> None:
        self._passes, self._job, self._summary, self._folder = passes, job, summary, folder
        self._ending = Ending(0)
        self._counters = Counters()
        self._files: list[str] = []

    def run(self) -> Ending:
        """Return how the job's last run ended."""
        summary = self._summary
        with self._noting_failure(_NOTHING_ADDED):
            capture = read(self._folder / summary.source.file)
            assert isinstance(capture, Capture)
            scope = find_scope(capture, whole=False, pattern=None, notes=[])
            self._run_passes([self._choose(each, scope.counted) for each in self._passes])
            if self._files:
                merge_counters(summary, scope.counted.kernels, self._counters, ", ".join(sorted(self._files)))
                conclude(capture, scope, summary)
                self._note_low_coverage()
        return self._ending

    def _choose(self, ncu_pass: Pass, window: Capture) -> Selection:
        pattern, limit = self._job.flags.get("kernel"), ncu_pass.launch_limit
        if ncu_pass.top_kernels_only:
            selection = choose_top_launches(window.kernels, window.symbols, pattern, limit)
        else:
            tensor_names = {row.name for row in self._summary.kernel_rows if row.tensor_core}
            selection = choose_launches(window.kernels, window.symbols, tensor_names, pattern, limit)
        if selection is None:
            raise StepsightError("the window has no kernel to measure, apart from collectives and what --kernel omits.")
        return selection

    def _run_passes(self, selections: list[Selection]) -> None:
        """Only the job's failure stops them. After ncu's, ranks on other machines still wait for the next run."""
        for number, (ncu_pass, selection) in enumerate(zip(self._passes, selections, strict=True), start=2):
            if self._ending != Ending(0):
                self._summary.notes.append(f"Pass {number - 1} failed or was interrupted, so no later pass ran.")
                return
            say(
                f"pass {number} of {len(self._passes) + 1}: ncu {ncu_pass.purpose}, in {selection.launch_count} "
                f"launches, after skipping {selection.launch_skip}."
            )
            with self._noting_failure(f"{_NOTHING_ADDED} in pass {number}"):
                self._measure(ncu_pass, selection, number)

    def _measure(self, ncu_pass: Pass, selection: Selection, number: int) -> None:
        run = run_under_ncu(ncu_pass.commands, self._job.with_flags(**asdict(selection)).repeated())
        self._ending, measurement = run.ending, run.window.measurement
        if run.aborted_with_nothing:
            self._summary.notes.insert(0, f"{_NOTHING_ADDED} in pass {number}: {run.ending.aborted_because}")
            return
        if measurement is None:
            raise StepsightError("the job did not reach its window.")
        report = self._folder / ncu_pass.file
        try:
            notes, _ = measurement.outcome()
            copy_report(measurement.report, report)
        finally:
            measurement.remove_files()
        self._counters.extend(read_report(report))
        self._counters.notes += notes
        self._files.append(report.name)
        if run.ending.aborted_because:
            self._summary.notes.insert(0, f"Pass {number} was ended early: {run.ending.aborted_because}")

    def _note_low_coverage(self) -> None:
        ncu = self._summary.ncu
        if ncu and (coverage := ncu.coverage_pct or 0) < 90 and "kernel" not in self._job.flags:
            self._summary.notes.append(
                f"The launches that ncu measured cover only {coverage:.0f}% of kernel time. Raise --launch-count, or "
                "seed the job so that every run launches the same kernels. Collectives are never measured."
            )

    @contextmanager
    def _noting_failure(self, consequence: str) -> Iterator[None]:
        """Nothing may be raised, since the first pass's summary has yet to reach the trackers."""
        try:
            yield
            return
        except KeyboardInterrupt:
            self._ending = Ending(-signal.SIGINT, interrupted=True)
            why = "it was interrupted."
        except Exception as error:
            why = describe(error)
            log_failure("measure with ncu", error)
        self._summary.notes.insert(0, f"{consequence}: {why}")
        warn(self._summary.notes[0])
