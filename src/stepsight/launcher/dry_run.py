"""`stepsight run --dry-run`: the commands, as they would be run."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.config.launch import LAUNCH_VARIABLE
from stepsight.config.settings import Selection
from stepsight.launcher.job import Job, NotLaunched
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.nsys_job import launch_command
from stepsight.launcher.running import supervisor_command
from stepsight.system.messages import warn
from stepsight.system.tools import find_tool

if TYPE_CHECKING:  # ncu's modules load pandas, which other launches don't need.
    from stepsight.launcher.ncu.commands import Commands

_SESSION = "stepsight-SESSION"


def describe(job: Job, request: Request, deep: bool) -> str:
    if deep:
        return _deep(job, request)
    if job.flags["tool"] == "ncu":
        from stepsight.launcher.ncu.run import selection_of

        return _under_ncu(job, _ncu_commands(job, request), selection_of(job))
    return _under_nsys(job) if job.flags["tool"] == "nsys" else _job(job)


def _deep(job: Job, request: Request) -> str:
    from stepsight.launcher.deep import deep_job, deep_request
    from stepsight.launcher.ncu.passes import plan_passes

    job = deep_job(job)
    text = f"# pass 1:\n{_under_nsys(job)}"
    for number, each in enumerate(plan_passes(_ncu_commands(job, deep_request(request)), job), start=2):
        planned = Selection(launch_count=each.launch_limit, kernel="KERNELS_FROM_PASS_1")
        text += f"\n# pass {number}, with the kernels, skip and count from pass 1:\n"
        text += _under_ncu(job, each.commands, planned)
    return text


def _job(job: Job) -> str:
    path = f"PYTHONPATH={shlex.quote(job.environment()['PYTHONPATH'])}"
    return f"{LAUNCH_VARIABLE}={shlex.quote(json.dumps({'flags': job.flags}))} {path} {shlex.join(job.command)}"


def _under_nsys(job: Job) -> str:
    return f"{shlex.join(launch_command(find_tool('nsys'), _SESSION))}\n# which starts:\n{_job(job)}"


def _ncu_commands(job: Job, request: Request) -> Commands:
    from stepsight.launcher.ncu.checks import ANY_CHIP, prepare
    from stepsight.launcher.ncu.commands import Commands
    from stepsight.launcher.ncu.reporting import resolve_request

    ncu, request = find_tool("ncu"), resolve_request(request, job)
    try:
        return prepare(request, trial=False)
    except NotLaunched as error:
        warn(f"the metrics were not checked against a chip: {error}")
        return Commands(ncu, request, ANY_CHIP)


def _under_ncu(job: Job, commands: Commands, selection: Selection) -> str:
    from stepsight.launcher.ncu.run import from_start_options

    report, log = Path(REPORT_FILE), Path("ncu.log")
    first = commands.launch() if commands.attaches else commands.launch_and_measure(selection, report, log)
    text = shlex.join([*first, *from_start_options(commands, job), *supervisor_command(_SESSION)])
    text += f"\n# which starts:\n{_job(job)}"
    if commands.attaches:
        text += f"\n# and when the window opens:\n{shlex.join(commands.attach('PORT', selection, report, log))}"
    return text
