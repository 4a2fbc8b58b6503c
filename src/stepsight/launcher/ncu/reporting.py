"""`stepsight run --tool ncu`. The job summarizes its own window where it can, and the launcher does otherwise."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from stepsight.analysis.counters import add_steps
from stepsight.api import summarize
from stepsight.capture.files import remove_fragments, remove_if_empty, saving_elsewhere_on_failure, write_atomically
from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.config.settings import DEFAULT_OUT_DIR
from stepsight.launcher.job import Job
from stepsight.launcher.ncu.checks import prepare
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.ncu.run import NcuRun, run_under_ncu
from stepsight.launcher.ncu.scan import marks_steps, serves
from stepsight.session.results import ANALYSIS_TIMEOUT_S, show
from stepsight.session.window import new_folder
from stepsight.summary import SUMMARY_FILE
from stepsight.system import processes
from stepsight.system.messages import Warner, say, warn
from stepsight.system.polling import wait_until
from stepsight.trackers import Handover


def resolve_request(request: Request, job: Job) -> Request:
    """Fill in `server` and `from_start` from the command's scripts. ncu needs both before the job starts."""
    if request.server is None:
        request = replace(request, server=serves(job.program, job.command))
    if request.from_start is not None:
        return request
    windowed = "skip" in job.flags or "count" in job.flags or marks_steps(job.program, job.command)
    return replace(request, from_start=not windowed)


def measure_job(request: Request, job: Job) -> int:
    """Run the job under ncu, see that its capture is summarized, and return the exit code."""
    request = resolve_request(request, job)
    commands = prepare(request)
    _announce(request, job)
    handover = Handover(Path(job.folder))
    code = 1
    if request.reruns:
        job = job.with_launch(launcher_reports=True)
        if job.shares_this_python() and not request.from_start:
            handover.serve()
    try:
        run = run_under_ncu(commands, job)
        code = run.ending.code
        with suppress(KeyboardInterrupt), Warner(job_goes_on=False).attempt("summarize the capture"):
            if run.aborted_with_nothing:
                _discard(run)
            elif request.from_start:
                _report(run, handover, under=Path(job.flags.get("out_dir", DEFAULT_OUT_DIR)).absolute())
            elif run.window.steps is not None:  # Or else the job, or the watch for its steps, has said why.
                if request.reruns:
                    _report(run, handover, under=run.window.out_dir)
                elif _left_unfinished(run):
                    _report(run, handover)
        return code
    finally:
        handover.close(code)


def _announce(request: Request, job: Job) -> None:
    if request.from_start:
        say(
            "launches count from the program's start. If it does train, or mark steps with stepsight, add "
            "--window to count them from its window."
        )
    if request.reruns:
        say("this replay mode runs the command once for each pass, so whatever it writes is written that often.")
    offer = "" if job.flags.get("stop_after_window") else " --stop-after-window ends the job when the capture is done."
    cost = "can stall every call for over 10 s" if request.server else "takes about a second"
    warn(f"the whole job is slower under ncu, and each measured launch {cost}.{offer}")


def _discard(run: NcuRun) -> None:
    """Remove a report with no launch in it, and the window's folder if that leaves it empty."""
    if run.window.measurement is not None:
        run.window.measurement.report.unlink(missing_ok=True)
    if run.window.out_dir is not None:
        remove_if_empty(run.window.out_dir)


def _left_unfinished(run: NcuRun) -> bool:
    """Wait for the job's analysis process, and say whether the window is still the launcher's to summarize."""
    assert run.window.out_dir is not None
    report = run.window.out_dir / REPORT_FILE
    wait_until(lambda: not processes.with_argument(str(report)), ANALYSIS_TIMEOUT_S)
    if (run.window.out_dir / SUMMARY_FILE).exists():
        return False
    return run.ending.aborted_because is not None or not run.window.closed


def _report(run: NcuRun, handover: Handover, under: Path | None = None) -> None:
    """Save, show and log the summary: in a new folder under `under`, or else in the window's own."""
    assert run.window.measurement is not None
    notes, _ = run.window.measurement.outcome()
    if run.ending.aborted_because:
        notes.insert(0, f"The job was ended early: {run.ending.aborted_because}")
    elif run.ending.interrupted or (run.window.steps is not None and not run.window.closed):
        notes.append(
            "The capture was interrupted: the job ended while ncu was measuring, so later launches are missing. "
            "Let it run on, or shorten the capture with --launch-count or --kernel."
        )
    steps = run.window.steps or {}
    name = f"step{steps['first']:06}" if steps else "ncu"
    written = run.window.measurement.report
    copy = partial(shutil.copyfile, written)
    with saving_elsewhere_on_failure(REPORT_FILE, copy, written.parent):
        folder = run.window.out_dir if under is None else new_folder(under, steps.get("stage"), name)
        assert folder is not None
        report = folder / REPORT_FILE
        if written != report:
            write_atomically(report, copy)
    summary = summarize(report)
    summary.notes = notes + summary.notes
    if steps:
        add_steps(summary, steps)
    try:
        files = summary.save(folder)
    finally:
        remove_fragments(folder)
    show(summary, folder)
    handover.log(summary, files, raw=[report])
