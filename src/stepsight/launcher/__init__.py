"""`stepsight run`: starting a job so that its windows are recorded. The job runs even when the tool can't."""

from __future__ import annotations

import os
import shutil
from typing import Any, NoReturn

from stepsight.capture.external import tool_attached
from stepsight.config.launch import REPLIES_VARIABLE, Launch, Replies
from stepsight.errors import StepsightError
from stepsight.launcher.dry_run import describe
from stepsight.launcher.job import Job, NotLaunched, private_folder
from stepsight.launcher.ncu.request import Request
from stepsight.launcher.nsys_job import run_under_nsys, working_nsys
from stepsight.launcher.observer import observed
from stepsight.launcher.signals import exit_like, restore_for_exec
from stepsight.launcher.step_watch import is_other_rank
from stepsight.system.messages import warn
from stepsight.system.switches import disabled

__all__ = ["describe_launch", "launch", "working_nsys"]


def launch(command: list[str], flags: dict[str, Any], request: Request, deep: bool) -> NoReturn:
    """Run the command with `flags` laid over its own settings, and end as it ends."""
    job = Job(_find_program(command[0]), command, Launch(flags))
    Launch().replies.explained()  # To a `stepsight run` around this one, which the job won't reply to.
    if disabled():
        _exec(job, dict(os.environ))
    tool = flags["tool"]
    if tool == "nsys" or (tool == "ncu" and not is_other_rank()):
        try:
            with private_folder() as folder:
                code = _run(job.with_launch(folder=str(folder)), request, deep)
            exit_like(code)
        except NotLaunched as error:
            if deep:
                raise
            fallback = "" if tool_attached(Launch()) else " torch.profiler records the window instead."
            warn(f"{error}{fallback}")
    _exec(job, observed(job.with_flags(tool="torch")).environment())


def describe_launch(command: list[str], flags: dict[str, Any], request: Request, deep: bool) -> str:
    """The commands that `launch` would run."""
    return describe(Job(_find_program(command[0]), command, Launch(flags)), request, deep)


def _run(job: Job, request: Request, deep: bool) -> int:
    """Return the job's exit code. ncu's modules are imported late: they load pandas, which nsys's jobs don't need."""
    if deep:
        from stepsight.launcher.deep import run_deep

        return run_deep(request, job)
    if job.flags["tool"] == "ncu":
        from stepsight.launcher.ncu.reporting import measure_job

        return measure_job(request, job)
    ending, _ = run_under_nsys(working_nsys(), job)
    return ending.code


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    hint = f"Did you mean: python {name}" if name.endswith(".py") else "Check its name, and that it is executable."
    raise StepsightError(f"{name}: no such command. {hint}")


def _exec(job: Job, environment: dict[str, str]) -> NoReturn:
    restore_for_exec()
    try:
        os.execve(job.program, job.command, environment)
    except OSError as error:
        Replies(environment.get(REPLIES_VARIABLE)).explained()
        raise StepsightError(f"{job.command[0]} can't be run: {error.strerror}. A script needs a #! line.") from None
