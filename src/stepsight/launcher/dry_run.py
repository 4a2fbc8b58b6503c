"""`stepsight run --dry-run`: the commands, as they would be run."""

from __future__ import annotations

import json
import shlex
from pathlib import Path

from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.config.launch import LAUNCH_VARIABLE
from stepsight.config.settings import Selection
from stepsight.launcher.job import Job, NotLaunched
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.nsys_job import launch_command
from stepsight.launcher.running import supervisor_command
from stepsight.system.messages import warn
from stepsight.system.tools import find_tool

_SESSION = "stepsight-SESSION"


def describe(job: Job, request: Request, deep: bool) -> str:
    if deep:
        from stepsight.launcher.deep import deep_job, deep_request

        job = deep_job(job)
        planned = Selection(launch_count=job.flags.get("launch_count"), kernel="KERNELS_FROM_PASS_1")
        second = _under_ncu(job, deep_request(request), planned)
        return f"# pass 1:\n{_under_nsys(job)}\n# pass 2, with the kernels, skip and count from pass 1:\n{second}"
    if job.flags["tool"] == "ncu":
        return _under_ncu(job, request, selection=None)
    return _under_nsys(job) if job.flags["tool"] == "nsys" else _job(job)


def _job(job: Job) -> str:
    return f"{LAUNCH_VARIABLE}={shlex.quote(json.dumps({'flags': job.flags}))} {shlex.join(job.command)}"


def _under_nsys(job: Job) -> str:
    return f"{shlex.join(launch_command(find_tool('nsys'), _SESSION))}\n# which starts:\n{_job(job)}"


def _under_ncu(job: Job, request: Request, selection: Selection | None) -> str:
    from stepsight.launcher.ncu.checks import ANY_CHIP, prepare
    from stepsight.launcher.ncu.commands import Commands
    from stepsight.launcher.ncu.reporting import resolve_request
    from stepsight.launcher.ncu.run import from_start_options, selection_of

    ncu, request = find_tool("ncu"), resolve_request(request, job)
    try:
        commands = prepare(request, trial=False)
    except NotLaunched as error:
        warn(f"the metrics were not checked against a chip: {error}")
        commands = Commands(ncu, request, ANY_CHIP)
    selection = selection or selection_of(job)
    report, log = Path(REPORT_FILE), Path("ncu.log")
    first = commands.launch() if commands.attaches else commands.launch_and_measure(selection, report, log)
    text = shlex.join([*first, *from_start_options(commands, job), *supervisor_command(_SESSION)])
    text += f"\n# which starts:\n{_job(job)}"
    if commands.attaches:
        text += f"\n# and when the window opens:\n{shlex.join(commands.attach('PORT', selection, report, log))}"
    return text
