"""Reading back a job's file of live readings, to log them later."""

from __future__ import annotations

import csv
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from stepsight.errors import StepsightError
from stepsight.live.reading import Activity, Reading
from stepsight.system.messages import warn

_START = re.compile(r'"?gpu"?([,;\t])"?ended_at')


def is_live_file(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return bool(_START.match(file.read(32)))
    return False


def read_live_file(path: Path) -> list[Reading]:
    """A job that is killed can leave half a line at the end."""
    *lines, rest = path.read_text("utf-8-sig", errors="replace").split("\n")
    if rest:
        warn(f"{path}: line {len(lines) + 1} has no line break, so it may be unfinished and is left out.")
    delimiter = found[1] if (found := _START.match(lines[0] if lines else "")) else ","
    if delimiter != ",":  # Nothing in these figures has a thousands separator.
        lines = [line.replace(",", ".") for line in lines]
    rows = csv.DictReader(lines, delimiter=delimiter)
    readings: dict[float, Reading] = {}
    try:
        for row in filter(lambda row: any(row.values()), rows):
            span = msgspec.convert([{}, *(row[name] for name in Reading._fields[1:])], Reading, strict=False)
            activity = msgspec.convert([row[name] or None for name in Activity._fields], Activity, strict=False)
            readings.setdefault(span.ended_at, span).gpus[row["gpu"]] = activity
    except (KeyError, csv.Error, msgspec.ValidationError):
        raise StepsightError(f"{path}: line {rows.line_num} is not a live reading. Mend it or remove it.") from None
    if not readings:
        raise StepsightError(f"{path}: it holds no live reading. Give the file of a job that ran longer.")
    return list(readings.values())
