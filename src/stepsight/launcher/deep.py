"""`stepsight run --deep`: nsys finds the kernels that matter, and a second run gives them to ncu."""

from __future__ import annotations

import signal
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from stepsight.analysis import conclude
from stepsight.analysis.merge import merge_counters
from stepsight.analysis.selection import choose_launches
from stepsight.analysis.steps import find_scope
from stepsight.capture.files import copy_report, remove_fragments
from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.errors import StepsightError, describe
from stepsight.launcher.job import Ending, Job, NotLaunched
from stepsight.launcher.ncu.checks import prepare
from stepsight.launcher.ncu.commands import DEEP_METRICS, DEEP_SECTIONS, Commands
from stepsight.launcher.ncu.reporting import resolve_request
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.ncu.run import run_under_ncu
from stepsight.launcher.nsys_job import run_under_nsys, working_nsys
from stepsight.launcher.running import run_without_tool
from stepsight.readers import read
from stepsight.readers.ncu.report import read_report
from stepsight.readers.tables import Capture
from stepsight.report.summary import Summary
from stepsight.session.results import show
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.retention import hold_captures, releasing
from stepsight.system.messages import Warner, log_failure, say, warn
from stepsight.trackers import Handover


def deep_request(request: Request) -> Request:
    """Choosing sections replaces the wider default. Mangled names are exact, and short enough to list."""
    request = replace(request, from_start=False, name_base="mangled")
    if request.sections or request.section_set:
        return request
    return replace(request, sections=DEEP_SECTIONS, metrics=(*DEEP_METRICS, *request.metrics))


def deep_job(job: Job) -> Job:
    """The job as both passes run it: it ends after its window, and leaves the summary to the launcher."""
    job = job.with_launch(launcher_reports=True, no_checkpoints=True)
    return job.with_flags(stop_after_window=True, every=None)


def run_deep(request: Request, job: Job) -> int:
    """Run both passes, save and log one summary, and return the exit code."""
    try:
        nsys, commands = working_nsys(), prepare(resolve_request(deep_request(request), job))
    except NotLaunched as error:
        raise StepsightError(f"--deep needs both nsys and ncu, and {error}") from None
    say(
        "the command runs twice, under nsys and then under ncu, and ends after its window each time. Lightning writes "
        "no checkpoint, but whatever else the script writes is written twice."
    )
    job = deep_job(job)
    handover = Handover(Path(job.folder))
    ending = Ending(1)
    if job.shares_this_python():
        handover.serve()
    try:
        say("pass 1 of 2: nsys.")
        ending, folders = run_under_nsys(nsys, job)
        first_code = ending.code
        folder = next((each for each in folders if (each / SUMMARY_FILE).exists()), None)
        if folder is None:
            ranks = job.launch.replies.ended_ranks
            if ending == Ending(0) and ranks and 0 not in ranks:
                say("pass 2 of 2: rank zero is elsewhere, and needs these ranks again.")
                ending = run_without_tool(job.repeated())
            else:
                say("nsys recorded no window, so there is no second pass.")
            return ending.code
        summary = Summary.load(folder / SUMMARY_FILE)
        with releasing(hold_captures(folder)):
            if ending == Ending(0):
                ending = _second_pass(commands, job, summary, folder)
            else:
                summary.notes.insert(0, "The first run failed or was interrupted, so ncu did not run.")
            raw = [file for file in (folder / summary.source.file, folder / REPORT_FILE) if file.exists()]
            with suppress(KeyboardInterrupt), Warner(job_goes_on=False).attempt("save the summary"):
                show(summary, folder)
                handover.log(summary, summary.save(folder), raw)
        remove_fragments(folder)
        handover.close(first_code)
        return ending.code
    finally:
        handover.close(ending.code)


def _second_pass(commands: Commands, job: Job, summary: Summary, folder: Path) -> Ending:
    """Add ncu's figures to the summary, or else a note on why there are none."""
    ending = Ending(0)
    try:
        capture = read(folder / summary.source.file)
        assert isinstance(capture, Capture)
        scope = find_scope(capture, whole=False, pattern=None, notes=[])
        kernels = scope.counted.kernels
        tensor_names = {row.name for row in summary.kernel_rows if row.tensor_core}
        limit = job.flags.get("launch_count") or commands.reduced_launch_count
        selection = choose_launches(kernels, capture.symbols, tensor_names, job.flags.get("kernel"), limit)
        if selection is None:
            raise StepsightError("the window has no kernel to measure, apart from collectives and what --kernel omits.")
        say(f"pass 2 of 2: ncu, on {selection.launch_count} launches, after skipping {selection.launch_skip}.")
        run = run_under_ncu(commands, job.with_flags(**asdict(selection)).repeated())
        ending = run.ending
        if run.aborted_with_nothing:
            summary.notes.insert(0, f"ncu added nothing to this summary: {ending.aborted_because}")
            return ending
        if run.window.measurement is None:
            raise StepsightError("the second run did not reach its window.")
        notes, _ = run.window.measurement.outcome()
        copy_report(run.window.measurement.report, folder)
        merge_counters(summary, kernels, read_report(folder / REPORT_FILE), REPORT_FILE)
        conclude(capture, scope, summary)
        if ending.aborted_because:
            summary.notes.insert(0, f"The second run was ended early: {ending.aborted_because}")
        summary.notes += notes
        if summary.ncu and (coverage := summary.ncu.coverage_pct or 0) < 90 and "kernel" not in job.flags:
            summary.notes.append(
                f"ncu's launches stand for only {coverage:.0f}% of kernel time. Raise --launch-count, or seed the job "
                "so that both runs launch the same kernels. Collectives are never measured."
            )
        return ending
    except KeyboardInterrupt:
        ending = Ending(-signal.SIGINT, interrupted=True)
        why = "it was interrupted."
    except Exception as error:  # The first pass's summary has yet to reach W&B.
        why = describe(error)
        log_failure("measure with ncu", error)
    summary.notes.insert(0, f"ncu added nothing to this summary: {why}")
    warn(summary.notes[0])
    return ending
