"""`StepsightCallback`: the front end for the transformers Trainer."""

from __future__ import annotations

import sys
from typing import Any

from transformers import TrainerCallback

from stepsight.frontends.callback import ONLY_THE_FIRST, BaseCallback
from stepsight.frontends.huggingface import TrainerSteps
from stepsight.frontends.setup import transformers_setup
from stepsight.session.steps import StepDriver
from stepsight.system.classes import is_a
from stepsight.system.switches import disabled


class StepsightCallback(BaseCallback, TrainerCallback):  # type: ignore[misc]
    """Records the Trainer's steps `skip` to `skip + count - 1`, and logs their summary.

    A step is one update, with all of its micro-batches. The arguments are those of `stepsight.Profiler`. By default
    the results go to W&B, MLflow and TensorBoard where `report_to` names them.

    Attributes:
        summaries: The windows summarized so far in this process.
    """

    _steps: TrainerSteps | None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
        if disabled():
            return
        with self._warner.attempt("attach to the Trainer"):
            trainer = _calling_trainer()
            own = [each for each in trainer.callback_handler.callbacks if isinstance(each, StepsightCallback)]
            if own[0] is not self:
                self._warner.warn(ONLY_THE_FIRST)
                return
            boards = [each for each in trainer.callback_handler.callbacks if is_a(each, "TensorBoardCallback")]
            driver = StepDriver(
                self._settings,
                self.summaries,
                setup=transformers_setup(trainer),
                stage="train",
                rank=args.process_index,
                loggers=boards,
                model=trainer.model,
            )
            self._attach(driver, TrainerSteps(trainer, driver, self._finish))
            driver.use_loader(kwargs.get("train_dataloader"))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.end()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.driver.check_pause()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is not None:
            self._steps.pause()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()

    def _finish(self, error: BaseException | None = None) -> None:
        steps, self._steps, self._driver = self._steps, None, None
        if steps is not None:
            with self._warner.attempt("detach from the Trainer"):
                steps.remove()
            steps.driver.close(error)


def _calling_trainer() -> Any:
    """A callback is not told its Trainer."""
    frame: Any = sys._getframe(2)
    while not is_a(trainer := frame.f_locals.get("self"), "Trainer"):
        frame = frame.f_back
    return trainer
