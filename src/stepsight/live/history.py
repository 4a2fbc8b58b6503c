"""A run's readings as a CSV file, so that they don't depend on any tracker."""

from __future__ import annotations

import csv
import os
import time
from pathlib import Path

from stepsight.live.reading import Activity, Reading

_SPAN = ("ended_at", "seconds", "first_step", "last_step", "global_step")


class History:
    def __init__(self, out_dir: Path) -> None:
        self._file = out_dir / f"live-{time.strftime('%Y%m%d-%H%M%S')}-pid{os.getpid()}.csv"

    def add(self, reading: Reading) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            if not file.tell():
                rows.writerow(["gpu", *_SPAN, *Activity._fields])
            for uuid, activity in reading.gpus.items():
                figures = (*(getattr(reading, name) for name in _SPAN), *activity)
                rows.writerow([uuid, *(None if value is None else round(value, 4) for value in figures)])
