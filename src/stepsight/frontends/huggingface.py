"""Finding steps and phases in the transformers Trainer.

It fetches a step's batches before any hook, has none around the forward and backward passes, and fires none on an
exception. So a few of its methods are tapped, on the instance, for as long as it trains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stepsight.frontends.taps import Tap, install_all
from stepsight.session.steps import Engine

_FOLLOW = "follow the Trainer's loop"

_Around = Callable[[], AbstractContextManager[None]]


class _Tap(Tap):
    def __init__(self, owner: Any, name: str, around: _Around, on_error: Callable[[BaseException], None]) -> None:
        super().__init__(owner, name)
        functools.update_wrapper(self, self.original, updated=())  # The Trainer reads some signatures.
        self._around, self._on_error = around, on_error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._around():
                return self.original(*args, **kwargs)
        except BaseException as error:
            self._on_error(error)
            raise


class TrainerSteps:
    def __init__(self, trainer: Any, engine: Engine, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` is told of an exception that is leaving the training loop."""
        self.engine = engine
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
        # A subclass may catch what an inner method raises, so only the outermost taps report it.
        outermost = ("_run_epoch",) if hasattr(trainer, "_run_epoch") else ("get_batch_samples", "training_step")
        self._taps = install_all(
            _Tap(owner, name, around, on_error if name in outermost else lambda error: None)
            for owner, name, around in arounds
            if hasattr(owner, name)
        )

    def begin(self) -> None:
        with self.engine.attempt(_FOLLOW):
            self.engine.begin_step(self._trainer.state.global_step)

    def end(self) -> None:
        self._ran = False
        self.engine.end_step()

    def pause(self) -> None:
        self.engine.drop_step(self._ran)
        self._ran = False
        self.engine.pause()

    def remove(self) -> None:
        for tap in self._taps:
            tap.remove()

    @contextmanager
    def _phase(self, name: str | None) -> Iterator[None]:
        outer = self.engine.phase
        self.engine.set_phase(name)
        try:
            yield
        finally:
            self.engine.set_phase(outer)

    @contextmanager
    def _fetch(self) -> Iterator[None]:
        self.begin()
        with self._phase("data"):
            yield

    @contextmanager
    def _micro_batch(self) -> Iterator[None]:
        self._ran = True
        with self._phase("forward"):
            yield
        with self.engine.attempt(_FOLLOW):
            if self._trainer.accelerator.sync_gradients:
                self.engine.set_phase("optimizer")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.engine.pause()
        yield
