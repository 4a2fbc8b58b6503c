"""A run's readings as a CSV file, which depends on no tracker and can be logged to one later."""

from __future__ import annotations

import csv
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stepsight.errors import StepsightError
from stepsight.live.reading import Activity, Reading, StepFigures
from stepsight.system.messages import warn

_SPAN = ("ended_at", "seconds", "first_step", "last_step", "global_step")
_START = re.compile(r'"?gpu"?([,;\t])"?ended_at')  # A spreadsheet may have saved it with another delimiter.


class History:
    """Appends readings to one process's file, with a row for each GPU that has counters, or else one with no GPU."""

    def __init__(self, out_dir: Path) -> None:
        self._file = out_dir / f"live-{time.strftime('%Y%m%d-%H%M%S')}-pid{os.getpid()}.csv"

    def add(self, reading: Reading) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            if not file.tell():
                rows.writerow(["gpu", *_SPAN, *Activity._fields, *StepFigures._fields])
            for uuid, activity in (reading.gpus or {"": Activity()}).items():
                figures = (*(getattr(reading, name) for name in _SPAN), *activity, *reading.steps)
                rows.writerow([uuid, *(None if value is None else round(value, 4) for value in figures)])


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
            steps = [row.get(name) or None for name in StepFigures._fields]  # Older files lack these columns.
            span = msgspec.convert([{}, *(row[name] for name in Reading._fields[1:-1]), steps], Reading, strict=False)
            activity = msgspec.convert([row[name] or None for name in Activity._fields], Activity, strict=False)
            gpus = readings.setdefault(span.ended_at, span).gpus
            if activity != Activity():
                gpus[row["gpu"]] = activity
    except (KeyError, csv.Error, msgspec.ValidationError):
        raise StepsightError(f"{path}: line {rows.line_num} is not a live reading. Correct it or remove it.") from None
    if not readings:
        raise StepsightError(f"{path}: it holds no live reading. Give the file of a job that ran longer.")
    return list(readings.values())
