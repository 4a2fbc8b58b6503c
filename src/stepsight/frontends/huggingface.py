"""Finding steps and phases in the transformers Trainer.

It fetches a step's batches before any hook, has none around the forward and backward passes, and fires none on an
exception. So a few of its methods are patched, on the instance, for as long as it trains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stepsight.frontends.patches import MethodPatch, install_all
from stepsight.session.steps import StepDriver

_FOLLOW = "follow the Trainer's loop"

_Around = Callable[..., AbstractContextManager[None]]


class _TrainerPatch(MethodPatch):
    """Runs a method inside the context manager that `around` makes of its arguments, and reports its exceptions."""

    def __init__(self, owner: Any, name: str, around: _Around, on_error: Callable[[BaseException], None]) -> None:
        super().__init__(owner, name)
        functools.update_wrapper(self, self.original, updated=())  # The Trainer reads some signatures.
        self._around, self._on_error = around, on_error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._around(*args, **kwargs):
                return self.original(*args, **kwargs)
        except BaseException as error:
            self._on_error(error)
            raise


class TrainerSteps:
    """Turns one Trainer's loop into a driver's steps and phases, until `remove` is called."""

    def __init__(self, trainer: Any, driver: StepDriver, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` is told of an exception that is leaving the training loop."""
        self.driver = driver
        self._trainer = trainer
        self._ran = False  # Whether the open step has had a batch.
        arounds: list[tuple[Any, str, _Around]] = [
            (trainer, "_run_epoch", functools.partial(self._phase, None)),
            (trainer, "get_batch_samples", self._fetch),
            (trainer, "training_step", self._micro_batch),
            (trainer, "_prepare_inputs", functools.partial(self._phase, "to_device")),
            (trainer.accelerator, "backward", functools.partial(self._phase, "backward")),
            (trainer, "evaluate", self._paused),
            (trainer, "_save_checkpoint", self._paused),
        ]
        # A subclass may catch what an inner method raises, so only the outermost patches report it.
        outermost = ("_run_epoch",) if hasattr(trainer, "_run_epoch") else ("get_batch_samples", "training_step")
        self._patches = install_all(
            _TrainerPatch(owner, name, around, on_error if name in outermost else lambda error: None)
            for owner, name, around in arounds
            if hasattr(owner, name)
        )

    def begin(self) -> None:
        with self.driver.attempt(_FOLLOW):
            self.driver.begin_step(self._trainer.state.global_step)

    def end(self) -> None:
        self._ran = False
        self.driver.end_step()

    def pause(self) -> None:
        self.driver.drop_step(self._ran)
        self._ran = False
        self.driver.pause()

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()

    @contextmanager
    def _phase(self, name: str | None, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        outer = self.driver.ranges.phase
        self.driver.set_phase(name)
        try:
            yield
        finally:
            self.driver.set_phase(outer)

    @contextmanager
    def _fetch(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        self.begin()
        with self._phase("data"):
            yield

    @contextmanager
    def _micro_batch(self, /, model: Any = None, inputs: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        self._ran = True
        self.driver.count_batch(inputs)
        with self._phase("forward"):
            yield
        with self.driver.attempt(_FOLLOW):
            if self._trainer.accelerator.sync_gradients:
                self.driver.set_phase("optimizer")

    @contextmanager
    def _paused(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        self.driver.pause()
        yield
