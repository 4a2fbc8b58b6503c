"""`stepsight run`: starting a job so that its windows are recorded. The job runs even when the tool can't."""

from __future__ import annotations

import json
import os
import shlex
import shutil
from pathlib import Path
from typing import Any, NoReturn

from stepsight.capture.external import tool_attached
from stepsight.errors import StepsightError
from stepsight.launcher.nsys_job import NotLaunched, launch_command, run_under_nsys
from stepsight.launcher.signals import exit_like, restore_for_exec
from stepsight.messages import say
from stepsight.settings import LAUNCH_VARIABLE, disabled
from stepsight.tools import LIBDW_HINT, find_tool, run_tool


def launch(command: list[str], flags: dict[str, Any]) -> NoReturn:
    """Run the command with `flags` laid over its own settings, and end as it ends."""
    program = _find_program(command[0])
    if disabled():
        _become(program, command, {})
    if flags["tool"] == "nsys":
        try:
            exit_like(run_under_nsys(working_nsys(), program, command, flags))
        except NotLaunched as error:
            say(f"warning: {error}" + ("" if tool_attached() else " torch.profiler records the window instead."))
    _become(program, command, {LAUNCH_VARIABLE: json.dumps({"flags": flags | {"tool": "torch"}})})


def describe_launch(command: list[str], flags: dict[str, Any]) -> str:
    _find_program(command[0])
    job = f"{LAUNCH_VARIABLE}={shlex.quote(json.dumps({'flags': flags}))} {shlex.join(command)}"
    if flags["tool"] != "nsys":
        return job
    return f"{shlex.join(launch_command(find_tool('nsys'), 'stepsight-SESSION'))}\n# which starts:\n{job}"


def working_nsys() -> str:
    """Find nsys, and rule out the faults that would otherwise show only after the window."""
    if tool_attached():
        raise NotLaunched("a profiler is attached already, so stepsight starts no nsys of its own.")
    try:
        nsys = find_tool("nsys")
        importers = Path(nsys).resolve().parent.parent.glob("*/QdstrmImporter")
        if any("libdw" in run_tool(str(importer), "--version", timeout=30).stdout for importer in importers):
            raise StepsightError(LIBDW_HINT)
    except StepsightError as error:
        raise NotLaunched(str(error)) from None
    return nsys


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    hint = f"Did you mean: python {name}" if name.endswith(".py") else "Check its name, and that it is executable."
    raise StepsightError(f"{name}: no such command. {hint}")


def _become(program: str, command: list[str], variables: dict[str, str]) -> NoReturn:
    restore_for_exec()
    try:
        os.execve(program, command, {**os.environ, **variables})
    except OSError as error:
        raise StepsightError(f"{command[0]} can't be run: {error.strerror}. A script needs a #! line.") from None
