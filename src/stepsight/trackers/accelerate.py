"""Any of accelerate's trackers but those for W&B, MLflow and TensorBoard. It gets the scalars."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stepsight.trackers.base import Context
from stepsight.trackers.plain import LoggerTracker


class AccelerateTracker(LoggerTracker):
    """Logs until the job's `end_training` finishes the tracker, and delivers what is still owed just before."""

    def __init__(self, context: Context, target: Any) -> None:
        super().__init__(context, target)
        self._before_finish: set[Callable[[], None]] = set()
        self._is_finished = False

    def before_run_finishes(self, callback: Callable[[], None]) -> None:
        if not self._before_finish:
            self.target.finish = partial(self._finish, self.target.finish)
        self._before_finish.add(callback)

    def log_scalars(self, figures: dict[str, float], step: int | None, *, save: bool) -> None:
        if not self._is_finished:
            self.target.log(figures, step=step)

    def _finish(self, finish: Callable[[], Any]) -> Any:
        with self.context.warner.attempt(f"log the last results to {self}"):
            for callback in list(self._before_finish):
                callback()
        self._is_finished = True
        return finish()
