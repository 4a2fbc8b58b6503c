"""`stepsight run`."""

from __future__ import annotations

import sys
from enum import Enum
from typing import Annotated, Any

import typer

from stepsight.cli.option_flags import to_launch_flags, with_option_flags
from stepsight.cli.output import show
from stepsight.errors import SettingsError, StepsightError


class Tool(str, Enum):
    nsys = "nsys"
    ncu = "ncu"
    torch = "torch"


class ReplayMode(str, Enum):
    kernel = "kernel"
    application = "application"
    range = "range"
    app_range = "app-range"


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


@with_option_flags
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job, as you would start it.")],
    tool: Annotated[Tool | None, typer.Option(help="The profiler that records the window.  [default: nsys]")] = None,
    deep: Annotated[bool, _flag("--deep", "Run the job under nsys, then again under ncu on its main kernels.")] = False,
    stop_after_window: Annotated[bool, _flag("--stop-after-window", "End the job after its first window.")] = False,
    section: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Under ncu, more sections to collect.")
    ] = None,
    section_set: Annotated[
        str | None, typer.Option("--set", metavar="NAME", help="Under ncu, a set of sections.")
    ] = None,
    metrics: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Under ncu, more metrics to collect.")
    ] = None,
    source: Annotated[bool, _flag("--source", "Under ncu, import SASS, for the hottest source lines.")] = False,
    replay_mode: Annotated[
        ReplayMode | None,
        typer.Option(help="Under ncu, how work is replayed to collect all counters.  [default: kernel]"),
    ] = None,
    from_start: Annotated[
        bool | None,
        _flag(
            "--from-start/--window",
            "Under ncu, count launches from the program's start or from its window.  [default: detected]",
        ),
    ] = None,
    target_processes_filter: Annotated[
        str | None, typer.Option(metavar="NAME", help="Under ncu, only processes of this name, or regex:PATTERN.")
    ] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Print what would be run.")] = False,
    server: Annotated[
        bool | None, _flag("--server/--no-server", "Under ncu, whether the job is a server.  [default: detected]")
    ] = None,
    **options: Any,
) -> None:
    """Run a job and record its windows with Nsight. These flags override the script's own settings."""
    if not sys.platform.startswith("linux"):
        raise StepsightError("`stepsight run` needs Linux. Elsewhere, add the callback and start the job as usual.")
    from stepsight.cli.run_conflicts import DEEP, check_together
    from stepsight.launcher import describe_launch, launch
    from stepsight.launcher.ncu.request import Request

    flags = {"tool": (tool or Tool.nsys).value, **to_launch_flags(options)}
    if stop_after_window:
        flags["stop_after_window"] = True
    request = Request(
        sections=_names(section),
        metrics=_names(metrics),
        section_set=section_set,
        source=source,
        replay_mode=(replay_mode or ReplayMode.kernel).value,
        process=target_processes_filter,
        from_start=from_start,
        server=server,
    )
    if deep and tool is not None:
        raise SettingsError(f"--tool can't be used with {DEEP}.")
    check_together(flags, request, deep=deep)
    if dry_run:
        show(describe_launch(command, flags, request, deep))
    else:
        launch(command, flags, request, deep)


def _names(given: list[str] | None) -> tuple[str, ...]:
    """Such a flag can be repeated, or hold several names with commas between them."""
    return tuple(name.strip() for names in given or () for name in names.split(",") if name.strip())
