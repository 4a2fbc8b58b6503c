"""`stepsight run`."""

from __future__ import annotations

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from stepsight.cli.output import show
from stepsight.config.ranks import choose_ranks
from stepsight.config.settings import check_measure, make_selection, set_live_options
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


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job, as you would start it.")],
    tool: Annotated[Tool | None, typer.Option(help="What records the window.  [default: nsys]")] = None,
    deep: Annotated[
        bool, _flag("--deep", "Run the job twice: under nsys, then under ncu on its main kernels.")
    ] = False,
    skip: Annotated[int | None, typer.Option(min=0, help="The window's first step, counted from zero.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="The steps in a window.")] = None,
    every: Annotated[int | None, typer.Option(min=1, help="Start a window every so many steps.")] = None,
    out_dir: Annotated[Path | None, typer.Option(help="Each window gets a new folder under this one.")] = None,
    upload_raw: Annotated[bool, _flag("--upload-raw", "Send raw captures to the tracker too.")] = False,
    stop_after_window: Annotated[bool, _flag("--stop-after-window", "End the job after its first window.")] = False,
    launch_skip: Annotated[int | None, typer.Option(min=0, help="ncu: the matching launches to pass over.")] = None,
    launch_count: Annotated[int | None, typer.Option(min=1, help="ncu: the launches to measure.")] = None,
    kernel: Annotated[str | None, typer.Option(metavar="REGEX", help="ncu: only kernels whose names match.")] = None,
    section: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="ncu: more sections to collect.")] = None,
    section_set: Annotated[str | None, typer.Option("--set", metavar="NAME", help="ncu: a set of sections.")] = None,
    metrics: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="ncu: more metrics to collect.")] = None,
    source: Annotated[bool, _flag("--source", "ncu: import SASS, for the hottest source lines.")] = False,
    replay_mode: Annotated[ReplayMode | None, typer.Option(help="ncu: how it repeats work.  [default: kernel]")] = None,
    from_start: Annotated[
        bool | None, _flag("--from-start/--window", "ncu: where launches count from.  [default: by the script]")
    ] = None,
    target_processes_filter: Annotated[
        str | None, typer.Option(metavar="NAME", help="ncu: only processes of this name, or regex:PATTERN.")
    ] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Print what would be run.")] = False,
    slow_factor: Annotated[float | None, typer.Option(help="Record when steps turn so many times slower.")] = None,
    max_disk_gb: Annotated[float | None, typer.Option(help="The cap on raw captures.  [default: 5]")] = None,
    server: Annotated[
        bool | None, _flag("--server/--no-server", "ncu: whether the job is a server.  [default: by the script]")
    ] = None,
    live_interval_s: Annotated[
        float | None, typer.Option(help="The seconds in a reading of the live counters; 0 for none.  [default: 5]")
    ] = None,
    dcgm_url: Annotated[str | None, typer.Option(metavar="URL", help="A dcgm-exporter, for live counters.")] = None,
    prometheus: Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help="Serve metrics here.")] = None,
    ranks: Annotated[
        str | None, typer.Option(metavar="LIST", help="The ranks to record: all, or such as 0,4-7.  [default: 0]")
    ] = None,
) -> None:
    """Run a job and record its windows with Nsight. These flags override the script's own settings."""
    if not sys.platform.startswith("linux"):
        raise StepsightError("`stepsight run` needs Linux. Elsewhere, add the callback and start the job as usual.")
    from stepsight.launcher import describe_launch, launch
    from stepsight.launcher.ncu.request import Request

    if every is not None and count is not None and every < count:
        raise SettingsError(f"--every {every} is less than --count {count}, so windows would overlap.")
    selection = vars(make_selection(launch_skip, launch_count, kernel))
    mode = (replay_mode or ReplayMode.kernel).value
    request = Request(
        _names(section),
        _names(metrics),
        section_set,
        source,
        mode,
        target_processes_filter,
        from_start=from_start,
        server=server,
    )
    if deep:
        unwanted = {"--tool": tool, "--every": every, "--launch-skip": launch_skip, "--from-start": from_start or None}
        _refuse(unwanted | {f"--replay-mode {mode}": "range" in mode or None}, "--deep, which works these out itself")
    elif tool is not Tool.ncu and (request != Request() or any(value is not None for value in selection.values())):
        raise SettingsError("the flags marked ncu in `stepsight run --help` need --tool ncu or --deep.")
    if tool is Tool.ncu:
        _refuse({"--every": every}, "--tool ncu, which measures one window in a run")
    if choose_ranks(ranks) not in (None, choose_ranks(0)) and (deep or tool is Tool.ncu):
        _refuse({"--ranks": ranks}, "--deep or --tool ncu: Nsight Compute measures rank zero alone")
    if "range" in mode:
        _refuse({"--kernel": kernel}, f"--replay-mode {mode}, which measures the window as a whole")
    if from_start:
        _refuse({"--skip": skip, "--count": count}, "--from-start, which counts launches and not steps")
    given = {
        "tool": (tool or Tool.nsys).value,
        "skip": skip,
        "count": count,
        "every": every,
        "out_dir": out_dir and str(out_dir.expanduser().absolute()),
        "upload_raw": upload_raw or None,
        "stop_after_window": stop_after_window or None,
        "slow_factor": check_measure("slow_factor", slow_factor),
        "max_disk_gb": check_measure("max_disk_gb", max_disk_gb),
        "ranks": ranks,
        **selection,
    }
    flags = {name: value for name, value in given.items() if value is not None}
    set_live_options(live_interval_s=live_interval_s, dcgm_url=dcgm_url, prometheus=prometheus)
    if dry_run:
        show(describe_launch(command, flags, request, deep))
    else:
        launch(command, flags, request, deep)


def _names(given: list[str] | None) -> tuple[str, ...]:
    """Such a flag can be repeated, or hold several names with commas between them."""
    return tuple(name.strip() for names in given or () for name in names.split(",") if name.strip())


def _refuse(flags: dict[str, object], other: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise SettingsError(f"{name} can't be used with {other}.")
