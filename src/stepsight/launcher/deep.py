"""`stepsight run --deep`: nsys finds the kernels that matter, and further runs give them to ncu."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stepsight.capture.files import remove_fragments
from stepsight.errors import StepsightError
from stepsight.launcher.job import Ending, Job, NotLaunched
from stepsight.launcher.ncu.checks import prepare
from stepsight.launcher.ncu.commands import DEEP_METRICS, DEEP_SECTIONS
from stepsight.launcher.ncu.passes import NcuPasses, plan_passes
from stepsight.launcher.ncu.reporting import resolve_request
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.nsys_job import run_under_nsys, working_nsys
from stepsight.launcher.running import run_without_tool
from stepsight.report.summary import Summary
from stepsight.session.results import show
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.retention import hold_captures, releasing
from stepsight.system.messages import Warner, say
from stepsight.trackers import Handover


def deep_request(request: Request) -> Request:
    """Choosing sections replaces the wider default. Mangled names are exact, and short enough to list."""
    request = replace(request, from_start=False, name_base="mangled")
    if request.sections or request.section_set:
        return request
    return replace(request, sections=DEEP_SECTIONS, metrics=(*DEEP_METRICS, *request.metrics))


def deep_job(job: Job) -> Job:
    """The job as every pass runs it: it ends after its window, and leaves the summary to the launcher."""
    job = job.with_launch(launcher_reports=True, no_checkpoints=True)
    return job.with_flags(stop_after_window=True, every=None)


def run_deep(request: Request, job: Job) -> int:
    """Run the passes, save and log one summary, and return the exit code."""
    try:
        nsys, commands = working_nsys(), prepare(resolve_request(deep_request(request), job))
    except NotLaunched as error:
        raise StepsightError(f"--deep needs both nsys and ncu, and {error}") from None
    passes = plan_passes(commands, job)
    runs = len(passes) + 1
    often = "twice" if runs == 2 else f"{runs} times"
    say(
        f"the command runs {often}, under nsys and then under ncu, and ends after its window each time. A "
        "Lightning or transformers Trainer writes no checkpoint, but whatever else the script writes by then, a plain "
        f"loop's checkpoints included, is written {often}."
    )
    job = deep_job(job)
    handover = Handover(Path(job.folder))
    ending = Ending(1)
    if job.shares_this_python():
        handover.serve()
    try:
        say(f"pass 1 of {runs}: nsys.")
        ending, folders = run_under_nsys(nsys, job)
        first_code = ending.code
        folder = next((each for each in folders if (each / SUMMARY_FILE).exists()), None)
        if folder is None:
            ranks = job.launch.replies.ended_ranks
            if ending == Ending(0) and ranks and 0 not in ranks:
                ending = _repeat_for_rank_zero(job, runs)
            else:
                say("nsys recorded no window, so there is no second pass.")
            return ending.code
        summary = Summary.load(folder / SUMMARY_FILE)
        with releasing(hold_captures(folder)):
            if ending == Ending(0):
                ending = NcuPasses(passes, job, summary, folder).run()
            else:
                summary.notes.insert(0, "The first run failed or was interrupted, so ncu did not run.")
            names = [summary.source.file, *(each.file for each in passes)]
            raw = [folder / name for name in names if (folder / name).exists()]
            with suppress(KeyboardInterrupt), Warner(job_goes_on=False).attempt("save the summary"):
                show(summary, folder)
                handover.log(summary, summary.save(folder), raw)
        remove_fragments(folder)
        handover.close(first_code)
        return ending.code
    finally:
        handover.close(ending.code)


def _repeat_for_rank_zero(job: Job, runs: int) -> Ending:
    for number in range(2, runs + 1):
        say(f"pass {number} of {runs}: rank zero is elsewhere, and needs these ranks again.")
        if (ending := run_without_tool(job.repeated())) != Ending(0):
            return ending
    return Ending(0)
