"""Any Lightning logger gets the scalars."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.trackers.scalars import axis_step, scalars


class LoggerTracker:
    def __init__(self, logger: Any, prefix: str) -> None:
        self._logger, self._prefix = logger, prefix

    def __str__(self) -> str:
        return type(self._logger).__name__

    def log(self, summary: Summary, files: list[Path]) -> None:
        self._logger.log_metrics(scalars(summary, self._prefix), step=axis_step(summary))
        self._logger.save()

    def log_live(self, reading: Reading) -> None:
        self._logger.log_metrics(reading.scalars(self._prefix), step=reading.global_step)
