"""`StepsightCallback`: the front end for the transformers Trainer."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from stepsight.classes import is_a
from stepsight.engine import Engine
from stepsight.huggingface_steps import TrainerSteps
from stepsight.messages import Warner
from stepsight.settings import DEFAULTS, disabled, front_end_settings
from stepsight.summary import Summary


class StepsightCallback(TrainerCallback):  # type: ignore[misc]
    """Records the Trainer's steps `skip` to `skip + count - 1`, and logs their summary.

    A step is one update, with all of its micro-batches. The arguments are those of `stepsight.Profiler`.

    Attributes:
        summaries: The windows summarized so far in this process.
    """

    def __init__(
        self,
        skip: int | None = 20,
        count: int = 5,
        *,
        every: int | None = None,
        out_dir: str | os.PathLike[str] | None = None,
        trackers: Iterable[Any] | None = None,
        tool: str | None = None,
        upload_raw: bool = False,
        launch_skip: int | None = None,
        launch_count: int | None = None,
        kernel: str | None = None,
        slow_factor: float | None = None,
        cooldown_s: float = DEFAULTS.cooldown_s,
        max_disk_gb: float | None = DEFAULTS.max_disk_gb,
    ) -> None:
        self._settings = front_end_settings(locals())
        self.summaries: list[Summary] = []
        self._warner = Warner()
        self._armed = False
        self._steps: TrainerSteps | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}

    def arm(self) -> None:
        """Start a window at the next step. It can be called from any thread."""
        if (steps := self._steps) is None:
            self._armed = True
        else:
            steps.engine.triggers.arm()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
        if disabled():
            return
        with self._warner.attempt("attach to the Trainer"):
            trainer = _calling_trainer()
            own = [each for each in trainer.callback_handler.callbacks if isinstance(each, StepsightCallback)]
            if own[0] is not self:
                self._warner.warn("only a Trainer's first StepsightCallback is used. For more windows, set every.")
                return
            engine = Engine(self._settings, stage="train", rank=args.process_index)
            engine.results.summaries = self.summaries
            self._steps = TrainerSteps(trainer, engine, self._finish)
            if self._armed:
                self._armed = False
                self.arm()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.end()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.engine.idle()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.pause()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()

    def _finish(self, error: BaseException | None = None) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            with self._warner.attempt("detach from the Trainer"):
                steps.remove()
            steps.engine.close(error)


def _calling_trainer() -> Any:
    """A callback is not told its Trainer."""
    frame: Any = sys._getframe(2)
    while not is_a(trainer := frame.f_locals.get("self"), "Trainer"):
        frame = frame.f_back
    return trainer
