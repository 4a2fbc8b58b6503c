"""The flags of `stepsight run` that contradict each other."""

from __future__ import annotations

from typing import Any

from stepsight.config.ranks import check_ranks
from stepsight.config.settings import Selection, flag_name
from stepsight.errors import SettingsError
from stepsight.launcher.ncu.request import Request

DEEP = "--deep, which works these out itself"


def check_together(flags: dict[str, Any], request: Request, *, deep: bool) -> None:
    """Raises SettingsError, naming two flags that can't go together."""

    def refuse(names: list[str], other: str) -> None:
        for name in names:
            if name in flags:
                raise SettingsError(f"{flag_name(name)} can't be used with {other}.")

    if "every" in flags and flags["every"] < flags.get("count", 1):
        raise SettingsError(
            f"--every {flags['every']} is less than --count {flags['count']}, so windows would overlap."
        )
    if not deep and flags["tool"] != "ncu":
        if request != Request() or flags.keys() & vars(Selection()):
            raise SettingsError("the flags for ncu in `stepsight run --help` need --tool ncu or --deep.")
        return
    replays_range = "range" in request.replay_mode
    if deep:
        refuse(["every", "launch_skip"], DEEP)
        if request.from_start:
            raise SettingsError(f"--from-start can't be used with {DEEP}.")
        if replays_range:
            raise SettingsError(f"--replay-mode {request.replay_mode} can't be used with {DEEP}.")
    refuse(["every"], "--tool ncu, which measures one window in a run")
    if check_ranks("--ranks", flags.get("ranks", 0)) != check_ranks("--ranks", 0):
        refuse(["ranks"], "--deep or --tool ncu: Nsight Compute measures rank zero alone")
    if replays_range:
        refuse(["kernel"], f"--replay-mode {request.replay_mode}, which measures the window as a whole")
    if request.from_start:
        refuse(["skip", "count"], "--from-start, which counts launches and not steps")
