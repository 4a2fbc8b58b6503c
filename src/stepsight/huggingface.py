"""`StepsightCallback`: the front end for the transformers Trainer."""

from __future__ import annotations

import functools
import sys
from typing import Any

from transformers.trainer_callback import TrainerCallback

from stepsight.config.launch import Launch
from stepsight.frontends import auto
from stepsight.frontends.callback import ONLY_THE_FIRST, BaseCallback
from stepsight.frontends.huggingface.steps import TrainerSteps
from stepsight.frontends.huggingface.trial import write_no_checkpoints
from stepsight.frontends.loop import profilers
from stepsight.frontends.setup import transformers_setup
from stepsight.session.steps import StepDriver
from stepsight.system.classes import is_a
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled
from stepsight.system.versions import too_old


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
            if not self._is_in_charge(trainer):
                return
            auto.stand_down()
            for name in ("transformers", "accelerate"):
                if args.process_index == 0 and (old := too_old(name, sys.modules[name].__version__)):
                    self._warner.warn(f"{old} Steps or phases may be missed.")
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

    def _is_in_charge(self, trainer: Any) -> bool:
        """One callback marks a Trainer's steps: the script's first."""
        if _scripts_callbacks(trainer)[0] is not self:
            self._warner.warn(ONLY_THE_FIRST)
            return False
        return True

    def _finish(self, error: BaseException | None = None) -> None:
        steps, self._steps, self._driver = self._steps, None, None
        if steps is not None:
            with self._warner.attempt("detach from the Trainer"):
                steps.remove()
            steps.driver.close(error)


class LauncherCallback(StepsightCallback):
    """What `stepsight run` gives a Trainer while it trains. It stands down where the script has its own front end."""

    def _is_in_charge(self, trainer: Any) -> bool:
        return not _scripts_callbacks(trainer) and not profilers


def add_to_every_trainer() -> None:
    """For `stepsight run`. Outside `train` a Trainer has no such callback, so none is pickled or copied with it."""
    from transformers.trainer import Trainer

    train = Trainer.train
    warner = Warner()

    @functools.wraps(train)
    def train_with_callback(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback = None
        with warner.attempt("turn checkpoints off"):
            if Launch.read().no_checkpoints:
                write_no_checkpoints(trainer)
        with warner.attempt("add the transformers callback"):
            auto.stand_down()  # Before the Trainer makes its optimizer.
            trainer.callback_handler.callbacks.append(callback := LauncherCallback())
        try:
            return train(trainer, *args, **kwargs)
        finally:
            if callback is not None:
                with warner.attempt("remove the transformers callback"):
                    callback._finish(sys.exc_info()[1])
                    trainer.pop_callback(LauncherCallback)

    Trainer.train = train_with_callback


def _scripts_callbacks(trainer: Any) -> list[StepsightCallback]:
    ours = [each for each in trainer.callback_handler.callbacks if isinstance(each, StepsightCallback)]
    return [each for each in ours if not isinstance(each, LauncherCallback)]


def _calling_trainer() -> Any:
    """A callback is not told its Trainer."""
    frame: Any = sys._getframe(2)
    while not is_a(trainer := frame.f_locals.get("self"), "Trainer"):
        frame = frame.f_back
    return trainer
