"""The settings in force: a script's options, overridden by environment variables and then by the launcher's flags."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepsight.config import checks
from stepsight.config.launch import Launch
from stepsight.config.options import Options, ServerOptions
from stepsight.config.ranks import RankChoice
from stepsight.config.signatures import list_options
from stepsight.errors import SettingsError
from stepsight.system.messages import warn
from stepsight.system.switches import OFF

DEFAULT_OUT_DIR = "stepsight-out"
LIVE_OPTIONS = ("live_interval_s", "dcgm_url", "prometheus")
OVERRIDDEN_BY_VARIABLES = (*LIVE_OPTIONS, "ranks", "rank_wait_s")

_OPTIONS = list_options(ServerOptions)


@dataclass(frozen=True)
class Selection:
    """The launches that ncu measures. None leaves the choice to the defaults."""

    launch_skip: int | None = None
    launch_count: int | None = None
    kernel: str | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Settings(ServerOptions):
    """Every option, checked and in its standard form. For four of them, that is another type than scripts give."""

    out_dir: Path | None = None
    trackers: tuple[Any, ...] | None = None
    prometheus: tuple[str, int] | None = None  # type: ignore[assignment]
    ranks: RankChoice | None = None  # type: ignore[assignment]

    stop_after_window: bool = False  # Only a flag sets this.
    rank_wait_s: float = 30  # Only a variable sets this.

    @property
    def selection(self) -> Selection:
        return Selection(self.launch_skip, self.launch_count, self.kernel)


def make_settings(options: Options) -> Settings:
    """Raises SettingsError for a bad option. A bad variable is ignored with a warning."""
    values = {name: _OPTIONS[name].checked(value) for name, value in vars(options).items()}
    if values["every"] is not None:
        checks.whole_number(values["count"], " (count), so that windows don't overlap")("every", values["every"])
    values |= _read_variables()
    for name, value in Launch.read().flags.items():
        is_text = name in ("out_dir", "ranks")  # JSON can't hold their standard forms.
        values[name] = _OPTIONS[name].checked(value) if is_text else value
    count, every = values["count"], values["every"]
    if every is not None and every < count:
        warn(f"count={count} is over every={every}, so windows hold {every} steps.")
        values["count"] = every
    if values["skip"] is None:
        values["skip"] = every
    return Settings(**values)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_for(name: str) -> str:
    return f"STEPSIGHT_{name.upper()}"


def read_variable(name: str, text: str) -> Any:
    """The setting that a variable with this text stands for."""
    if name == "rank_wait_s":
        return checks.at_least(0)(name, _parse(text, float))
    if name == "ranks":
        return _OPTIONS[name].checked(text)
    if text.lower() in OFF:
        return None
    if text.lower() in ("true", "yes", "on"):
        return _OPTIONS[name].checked(True)
    return _OPTIONS[name].checked(_parse(text, int if text.isdecimal() else float))


def _read_variables() -> dict[str, Any]:
    values = {}
    for name in OVERRIDDEN_BY_VARIABLES:
        if text := os.environ.get(variable_for(name), "").strip():
            try:
                values[name] = read_variable(name, text)
            except SettingsError as error:
                warn(f"{variable_for(name)} is ignored: {error}")
    return values


def _parse(text: str, number: Callable[[str], float]) -> float | str:
    """Text that is no number stays as it is, for the check to accept or to quote."""
    with suppress(ValueError):
        return number(text)
    return text
