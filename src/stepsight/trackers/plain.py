"""Any other Lightning logger, and the user's own tracker objects.

They may not be safe on another thread, so `log` and `log_live` call them directly.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.run import Run
from stepsight.trackers.base import BaseTracker, Context
from stepsight.trackers.run import run_scalars
from stepsight.trackers.scalars import axis_step, scalars


class ObjectTracker(BaseTracker):
    """An object with `log(summary, files)`, and perhaps `log_live(reading)` and `log_run(run)`."""

    def __init__(self, context: Context, target: Any) -> None:
        super().__init__(context)
        self.target = target

    def __str__(self) -> str:
        return str(self.target)

    def log(self, summary: Summary, files: list[Path]) -> None:
        self.target.log(summary, files)

    def log_live(self, reading: Reading) -> None:
        if hasattr(self.target, "log_live"):
            self.target.log_live(reading)

    def log_run(self, run: Run) -> None:
        if hasattr(self.target, "log_run"):
            self.target.log_run(run)


class LoggerTracker(ObjectTracker):
    """A Lightning logger, which gets the scalars."""

    def __str__(self) -> str:
        return type(self.target).__name__

    def log(self, summary: Summary, files: list[Path]) -> None:
        self.log_scalars(scalars(summary, self.context.prefix), axis_step(summary), save=True)

    def log_live(self, reading: Reading) -> None:
        self.log_scalars(reading.scalars(self.context.prefix), reading.global_step, save=False)

    def log_run(self, run: Run) -> None:
        self.log_scalars(run_scalars(run, self.context.prefix), run.global_step, save=True)

    def log_scalars(self, figures: dict[str, float], step: int | None, *, save: bool) -> None:
        self.target.log_metrics(figures, step=step)
        if save:
            self.target.save()
