"""Checks of options' values. Each takes the option's name and its value, and returns the value in its standard form."""

from __future__ import annotations

import numbers
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepsight.errors import SettingsError

Check = Callable[[str, Any], Any]

TOOLS = ("torch", "nsys", "ncu")
PROMETHEUS_PORT = 9464


def whole_number(least: int, why: str = "") -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise SettingsError(f"{name} is {value!r}; it must be a whole number of at least {least}{why}.")
        return operator.index(value)

    return check


def at_least(least: float) -> Check:
    return _number(lambda value: value >= least, f"of at least {least}")


def over(limit: float) -> Check:
    return _number(lambda value: value > limit, f"over {limit}")


def _number(is_in_range: Callable[[Any], bool], wanted: str) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not is_in_range(value):
            raise SettingsError(f"{name} is {value!r}; it must be a number {wanted}.")
        return float(value)

    return check


def switch(name: str, value: Any) -> bool:
    return bool(value)


def folder(name: str, value: Any) -> Path:
    return Path(value).expanduser().absolute()


def tool_name(name: str, value: Any) -> str:
    if value not in TOOLS:
        raise SettingsError(f"{name} is {value!r}; choose one of {', '.join(TOOLS)}.")
    return str(value)


def regex(name: str, value: Any) -> str:
    try:
        return str(re.compile(value.removeprefix("regex:")).pattern)  # The prefix is ncu's own habit.
    except (re.error, AttributeError, TypeError) as error:
        raise SettingsError(f"{name} is {value!r}; it must be a regular expression, as text ({error}).") from None


def exporter_url(name: str, value: Any) -> str:
    """The message leaves the value out, since it can hold a password."""
    if not isinstance(value, str) or not re.fullmatch(r"https?://\S+|[^\s/]+:\d+(/\S*)?", value.strip(), re.I):
        raise SettingsError(f"{name} must be a dcgm-exporter's address, such as http://localhost:9400/metrics.")
    return value.strip() if "://" in value else f"http://{value.strip()}"


def host_and_port(name: str, value: Any) -> tuple[str, int] | None:
    if value is False:
        return None
    address = PROMETHEUS_PORT if value == 1 else value  # That is True, or a variable that is set to 1.
    host, _, port = str(address).strip().rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and int(port) < 2**16) or "/" in host:
        raise SettingsError(f'{name} is {value!r}; it must be True, a port, or "HOST:PORT".')
    return host.strip("[]") or "127.0.0.1", int(port)
