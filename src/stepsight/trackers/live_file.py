"""Reading back a job's file of live readings, to log them later."""

from __future__ import annotations

import csv
from contextlib import suppress
from pathlib import Path

import msgspec

from stepsight.errors import StepsightError
from stepsight.live.reading import Activity, Reading

_START = b"gpu,ended_at,"


def is_live_file(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_START)) == _START
    return False


def read_live_file(path: Path) -> list[Reading]:
    """A job that is killed can leave half a line at the end."""
    rows = csv.DictReader(path.read_text("utf-8", errors="replace").split("\n")[:-1])
    readings: dict[float, Reading] = {}
    try:
        for row in rows:
            span = msgspec.convert([{}, *(row[name] for name in Reading._fields[1:])], Reading, strict=False)
            activity = msgspec.convert([row[name] or None for name in Activity._fields], Activity, strict=False)
            readings.setdefault(span.ended_at, span).gpus[row["gpu"]] = activity
    except (KeyError, csv.Error, msgspec.ValidationError):
        raise StepsightError(f"{path}: line {rows.line_num} is not a live reading. Mend it or remove it.") from None
    if not readings:
        raise StepsightError(f"{path}: it holds no live reading. Give the file of a job that ran longer.")
    return list(readings.values())
