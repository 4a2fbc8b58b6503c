"""The options that every front end takes, and the launcher's way of overriding them."""

from __future__ import annotations

import numbers
import operator
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from stepsight.config.launch import Launch
from stepsight.config.ranks import RankChoice, choose_ranks
from stepsight.config.trackers import check_trackers
from stepsight.errors import SettingsError
from stepsight.system.messages import warn
from stepsight.system.switches import OFF

STEPS_VARIABLE = "STEPSIGHT_STEPS"  # JSON for the analysis process: the steps of an ncu window.
CAP_VARIABLE = "STEPSIGHT_MAX_DISK_GB"  # JSON for the analysis process.
DEFAULT_OUT_DIR = "stepsight-out"
TOOLS = ("torch", "nsys", "ncu")
PROMETHEUS_PORT = 9464


@dataclass(frozen=True)
class Selection:
    """The launches that ncu measures. None leaves the choice to the defaults."""

    launch_skip: int | None = None
    launch_count: int | None = None
    kernel: str | None = None


def make_selection(launch_skip: int | None, launch_count: int | None, kernel: str | None) -> Selection:
    if kernel is not None:
        try:
            kernel = re.compile(kernel.removeprefix("regex:")).pattern  # The prefix is ncu's own habit.
        except (re.error, AttributeError, TypeError) as error:
            raise SettingsError(f"kernel is {kernel!r}; it must be a regular expression, as text ({error}).") from None
    return Selection(
        None if launch_skip is None else _whole("launch_skip", launch_skip, 0),
        None if launch_count is None else _whole("launch_count", launch_count, 1),
        kernel,
    )


@dataclass(frozen=True)
class Settings:
    skip: int | None
    count: int
    every: int | None
    out_dir: Path | None
    trackers: tuple[Any, ...] | None
    tool: str | None
    upload_raw: bool
    selection: Selection = Selection()
    stop_after_window: bool = False
    slow_factor: float | None = None
    cooldown_s: float = 600
    max_disk_gb: float | None = 5
    time_limit_s: float = 30
    live_interval_s: float | None = 5
    dcgm_url: str | None = field(default=None, repr=False)  # It can hold a password.
    prometheus: tuple[str, int] | None = None
    ranks: RankChoice | None = None
    rank_wait_s: float = 30


DEFAULTS = Settings(20, 5, None, None, None, None, False)
# The least value of each option that is a measure, whether that value is allowed itself, and whether None is.
_MEASURES = {
    "slow_factor": (1, False, True),
    "cooldown_s": (0, True, False),
    "max_disk_gb": (0, True, True),
    "time_limit_s": (0, False, False),
    "live_interval_s": (1, True, True),
    "rank_wait_s": (0, True, False),
}


def front_end_settings(given: Mapping[str, Any]) -> Settings:
    """From a front end's arguments, by name."""
    names = ("skip", "count", "every", "out_dir", "trackers", "tool", "upload_raw")
    settings = make_settings(
        selection=make_selection(given["launch_skip"], given["launch_count"], given["kernel"]),
        **{name: given[name] for name in (*names, *_MEASURES) if name in given},
    )
    live = {name: check(given[name]) for name, check in LIVE_OPTIONS.items()}
    live = {name: _overridden(name, live[name], check, _from_text) for name, check in LIVE_OPTIONS.items()}
    ranks = _overridden("ranks", choose_ranks(given["ranks"]), choose_ranks)
    wait_s = _overridden("rank_wait_s", settings.rank_wait_s, partial(check_measure, "rank_wait_s"), _number)
    return replace(settings, **live, ranks=settings.ranks or ranks, rank_wait_s=wait_s)


def _overridden(name: str, value: Any, check: Callable[[Any], Any], parse: Callable[[str], Any] = str) -> Any:
    variable = f"STEPSIGHT_{name.upper()}"
    if text := os.environ.get(variable, "").strip():
        try:
            return check(parse(text))
        except SettingsError as error:
            warn(f"{variable} is ignored: {error}")
    return value


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text


def _from_text(text: str) -> Any:
    if text.lower() in OFF:
        return None
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text.lower() in ("true", "yes", "on") or text


def _address(given: Any) -> tuple[str, int] | None:
    if given is None or given is False:
        return None
    host, _, port = str(PROMETHEUS_PORT if given is True or given == 1 else given).strip().rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and int(port) < 2**16) or "/" in host:
        raise SettingsError(f'prometheus is {given!r}; it must be True, a port, or "HOST:PORT".')
    return host.strip("[]") or "127.0.0.1", int(port)


def _url(given: Any) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or not re.fullmatch(r"https?://\S+|[^\s/]+:\d+(/\S*)?", given.strip(), re.I):
        raise SettingsError("dcgm_url must be a dcgm-exporter's address, such as http://localhost:9400/metrics.")
    return given.strip() if "://" in given else f"http://{given.strip()}"


# Each has a variable, STEPSIGHT_ and its name in capitals, which overrides the script.
LIVE_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "live_interval_s": lambda given: check_measure("live_interval_s", given),
    "dcgm_url": _url,
    "prometheus": _address,
}


def set_live_options(**given: object) -> None:
    """For the jobs that this process starts. They are kept out of the launcher's flags, which a dry run prints."""
    for name, value in given.items():
        if value is not None:
            LIVE_OPTIONS[name](_from_text(text := str(value or 0)))
            os.environ[f"STEPSIGHT_{name.upper()}"] = text


def check_measure(name: str, value: Any) -> float | None:
    least, inclusive, optional = _MEASURES[name]
    if value is None and optional:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value >= least if inclusive else value > least)):
        raise SettingsError(
            f"{name} is {value!r}; it must be a number {'of at least' if inclusive else 'over'} {least}."
        )
    return float(value)


def make_settings(
    skip: int | None,
    count: int,
    every: int | None,
    out_dir: str | os.PathLike[str] | None,
    trackers: Any,
    tool: str | None,
    upload_raw: bool,
    selection: Selection | None = None,
    **measures: float | None,
) -> Settings:
    """Check a front end's arguments, then lay the launcher's flags over them."""
    count = _whole("count", count, 1)
    if tool is not None and tool not in TOOLS:
        raise SettingsError(f"tool is {tool!r}; choose one of {', '.join(TOOLS)}.")
    settings = Settings(
        skip=None if skip is None else _whole("skip", skip, 0),
        count=count,
        every=None if every is None else _whole("every", every, count, " (count), so that windows don't overlap"),
        out_dir=None if out_dir is None else Path(out_dir).expanduser().absolute(),
        trackers=None if trackers is None else check_trackers(trackers),
        tool=tool,
        upload_raw=upload_raw,
    )
    flags: dict[str, Any] = {name: check_measure(name, value) for name, value in measures.items()} | Launch.read().flags
    if "out_dir" in flags:
        flags["out_dir"] = Path(flags["out_dir"])
    flags["ranks"] = choose_ranks(flags.get("ranks"))
    chosen = {name: flags.pop(name) for name in vars(Selection()) if name in flags}
    settings = replace(settings, selection=replace(selection or Selection(), **chosen), **flags)
    if settings.every is not None and settings.every < settings.count:
        warn(f"count={settings.count} is over every={settings.every}, so windows hold {settings.every} steps.")
        settings = replace(settings, count=settings.every)
    return replace(settings, skip=settings.every) if settings.skip is None else settings


def _whole(name: str, value: Any, least: int, why: str = "") -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SettingsError(f"{name} is {value!r}; it must be a whole number of at least {least}{why}.")
    return operator.index(value)
