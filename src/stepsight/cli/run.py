"""`stepsight run`."""

from __future__ import annotations

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from stepsight.errors import SettingsError, StepsightError


class Tool(str, Enum):
    nsys = "nsys"
    torch = "torch"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job, as you would start it.")],
    tool: Annotated[Tool, typer.Option(help="What records the window.")] = Tool.nsys,
    skip: Annotated[int | None, typer.Option(min=0, help="The window's first step, counted from zero.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="The steps in a window.")] = None,
    every: Annotated[int | None, typer.Option(min=1, help="Start a window every so many steps.")] = None,
    out_dir: Annotated[Path | None, typer.Option(help="Each window gets a new folder under this one.")] = None,
    upload_raw: Annotated[bool, typer.Option("--upload-raw", help="Send raw captures to the tracker too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be run.")] = False,
) -> None:
    """Run a job and record its windows with Nsight Systems. These flags override the script's own settings."""
    if not sys.platform.startswith("linux"):
        raise StepsightError("`stepsight run` needs Linux. Elsewhere, add the callback and start the job as usual.")
    from stepsight.launcher import describe_launch, launch

    if every is not None and count is not None and every < count:
        raise SettingsError(f"--every {every} is less than --count {count}, so windows would overlap.")
    given = {
        "tool": tool.value,
        "skip": skip,
        "count": count,
        "every": every,
        "out_dir": out_dir and str(out_dir.expanduser().absolute()),
        "upload_raw": upload_raw or None,
    }
    flags = {name: value for name, value in given.items() if value is not None}
    if dry_run:
        print(describe_launch(command, flags))
    else:
        launch(command, flags)
