"""The options that every front end takes, and the launcher's way of overriding them."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stepsight.errors import SettingsError
from stepsight.messages import say

LAUNCH_VARIABLE = "STEPSIGHT_LAUNCH"  # JSON from `stepsight run`: its flags, and its nsys session.
DEFAULT_OUT_DIR = "stepsight-out"
TOOLS = ("torch", "nsys", "ncu")
TRACKER_NAMES = ("wandb",)


def disabled() -> bool:
    return os.environ.get("STEPSIGHT_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def launch_details() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(LAUNCH_VARIABLE) or "{}"))


@dataclass(frozen=True)
class Settings:
    skip: int
    count: int
    every: int | None
    out_dir: Path | None
    trackers: tuple[Any, ...] | None
    tool: str | None
    upload_raw: bool


def make_settings(
    skip: int,
    count: int,
    every: int | None,
    out_dir: str | os.PathLike[str] | None,
    trackers: Any,
    tool: str | None,
    upload_raw: bool,
) -> Settings:
    """Check a front end's arguments, then lay the launcher's flags over them."""
    count = _whole("count", count, 1)
    if tool is not None and tool not in TOOLS:
        raise SettingsError(f"tool is {tool!r}; choose one of {', '.join(TOOLS)}.")
    settings = Settings(
        skip=_whole("skip", skip, 0),
        count=count,
        every=None if every is None else _whole("every", every, count, " (count), so that windows don't overlap"),
        out_dir=None if out_dir is None else Path(out_dir).expanduser().absolute(),
        trackers=None if trackers is None else _trackers(trackers),
        tool=tool,
        upload_raw=upload_raw,
    )
    flags = launch_details().get("flags", {})
    if "out_dir" in flags:
        flags["out_dir"] = Path(flags["out_dir"])
    settings = replace(settings, **flags)
    if settings.every is not None and settings.every < settings.count:
        say(f"warning: count={settings.count} is over every={settings.every}, so windows hold {settings.every} steps.")
        settings = replace(settings, count=settings.every)
    return settings


def _whole(name: str, value: Any, least: int, why: str = "") -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SettingsError(f"{name} is {value!r}; it must be a whole number of at least {least}{why}.")
    return operator.index(value)


def _trackers(given: Any) -> tuple[Any, ...]:
    trackers = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for tracker in trackers:
        if not (hasattr(tracker, "log") or hasattr(tracker, "log_metrics") or tracker in TRACKER_NAMES):
            raise SettingsError(
                f"{tracker!r} is not a tracker. Give {' or '.join(map(repr, TRACKER_NAMES))}, a W&B run, "
                "a Lightning logger, or an object with a log(summary, files) method."
            )
    return trackers
