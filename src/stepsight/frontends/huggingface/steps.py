"""Finding steps and phases in the transformers Trainer.

It fetches a step's batches before any hook, has none around the forward and backward passes, and fires none on an
exception. So a few of its methods are patched, on the instance: some for as long as it trains, and those that only
name a phase for the length of a step that a tool records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any

from stepsight import markers
from stepsight.capture.model.names import unwrapped
from stepsight.frontends.patches import MethodPatch, install_all
from stepsight.session.steps import StepDriver

_FOLLOW = "follow the Trainer's loop"

_Method = Callable[..., Any]
_Place = tuple[Any, str, _Method]  # An object, its method's name, and the `around` of a `_TrainerPatch`.


class _TrainerPatch(MethodPatch):
    """Calls `around` in a method's place, with that method and then its arguments."""

    def __init__(self, owner: Any, name: str, around: _Method) -> None:
        super().__init__(owner, name)
        update_wrapper(self, self.original, updated=())  # The Trainer reads some signatures.
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A scheduler looks for a mark of its own on the optimizer's `step`."""
        return getattr(self.original, name)


class TrainerSteps:
    """Turns one Trainer's loop into a driver's steps and phases, until `remove` is called."""

    def __init__(self, trainer: Any, driver: StepDriver, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` is told of an exception that is leaving the training loop."""
        self.driver = driver
        self._trainer, self._on_error = trainer, on_error
        self._ran = False  # Whether the open step has had a batch.
        self._phase_patches: list[MethodPatch] = []
        self._patches = _install(self._loop_places())

    def begin(self) -> None:
        driver, number = self.driver, self._trainer.state.global_step
        if driver.ranges.in_step or driver.begin_idle_step(number, number):
            return
        driver.begin_step(number)
        if driver.marking and not self._phase_patches:
            with driver.attempt(_FOLLOW):
                self._phase_patches = _install(self._phase_places())

    def end(self) -> None:
        self._leave_step()
        self.driver.end_step()

    def pause(self) -> None:
        self.driver.drop_step(self._ran)
        self._leave_step()
        self.driver.pause()

    def remove(self) -> None:
        self._leave_step()
        _remove(self._patches)

    def _leave_step(self) -> None:
        self._ran = False
        if self._phase_patches:
            with self.driver.attempt(_FOLLOW):
                _remove(self._phase_patches)

    def _loop_places(self) -> Iterator[_Place]:
        trainer, driver = self._trainer, self.driver
        yield trainer, "get_batch_samples", self._fetch
        yield trainer, "training_step", self._micro_batch
        yield trainer, "evaluate", partial(self._between_steps, driver.begin_validation, driver.end_validation)
        yield trainer, "_save_checkpoint", partial(self._between_steps, driver.begin_checkpoint, driver.end_checkpoint)
        # A subclass may catch what an inner method raises, so only those that the loop itself calls report it.
        if hasattr(trainer, "_run_epoch"):
            yield trainer, "_run_epoch", self._report_error
        else:
            for name in ("get_batch_samples", "training_step", "_maybe_log_save_evaluate"):
                yield trainer, name, self._report_error
            yield trainer.optimizer, "step", self._report_error
            yield trainer.callback_handler, "call_event", self._report_error

    def _phase_places(self) -> Iterator[_Place]:
        trainer = self._trainer
        yield trainer.accelerator, "backward", partial(self._in_phase, "backward")
        if (deepspeed := getattr(trainer.accelerator, "deepspeed_engine_wrapped", None)) is not None:
            yield deepspeed.engine, "step", self._update_inside_backward
        if _overrides(trainer, "_prepare_inputs"):
            yield trainer, "_prepare_inputs", partial(self._in_phase, "prepare_inputs")
            yield trainer, "_prepare_input", partial(self._in_phase, "to_device")
        else:
            yield trainer, "_prepare_inputs", partial(self._in_phase, "to_device")
        if any(_overrides(trainer, name) for name in ("get_batch_samples", "training_step", "_prepare_inputs")):
            yield unwrapped(trainer.model), "generate", partial(self._in_phase, "generate")
            yield trainer, "_generate", partial(self._in_phase, "generate")  # TRL's, which may ask vLLM instead.

    def _fetch(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        self.begin()
        return self._in_phase("data", method, *args, **kwargs)

    def _micro_batch(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        driver = self.driver
        self._ran = True
        driver.count_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))
        if not driver.marking:
            return method(*args, **kwargs)
        loss = self._in_phase("forward", method, *args, **kwargs)
        self._begin_update()
        return loss

    def _update_inside_backward(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_update()
        return method(*args, **kwargs)

    def _begin_update(self) -> None:
        """After the last micro-batch, the rest of the step is the optimizer's."""
        with self.driver.attempt(_FOLLOW):
            if self._trainer.accelerator.sync_gradients:
                self.driver.set_phase(markers.OPTIMIZER)

    def _in_phase(self, name: str, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        driver = self.driver
        outer = driver.ranges.phase
        driver.set_phase(name)
        try:
            return method(*args, **kwargs)
        finally:
            if driver.ranges.phase == name:  # Or else the update has begun.
                driver.set_phase(outer)

    def _between_steps(self, begin: _Method, end: _Method, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        self.driver.pause()
        begin()
        try:
            return method(*args, **kwargs)
        finally:
            end()

    def _report_error(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._on_error(error)
            raise


def _install(places: Iterator[_Place]) -> list[MethodPatch]:
    return install_all(_TrainerPatch(owner, name, around) for owner, name, around in places if hasattr(owner, name))


def _remove(patches: list[MethodPatch]) -> None:
    while patches:  # The last first, since a method can have two.
        patches.pop().remove()


def _overrides(trainer: Any, name: str) -> bool:
    """Whether a subclass from outside transformers has its own version of a method."""
    owners = (kind for kind in type(trainer).__mro__ if name in vars(kind))
    return any(not kind.__module__.startswith("transformers.") for kind in owners)
