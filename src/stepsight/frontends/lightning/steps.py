"""Finding steps and phases in a Lightning loop.

Lightning fetches a batch and copies it to the device before any callback hook runs. The Trainer's profiler is told
of both, and of every hook, so its `start` and `stop` are tapped. The profiler itself keeps working.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from stepsight.frontends.taps import Tap, install_all
from stepsight.session.steps import Engine

# For each stage: its fetch, its step, and the word in its batch hooks.
_STAGES = {
    "fit": ("train_dataloader_next", "training_step", "train"),
    "validate": ("val_next", "validation_step", "validation"),
    "test": ("test_next", "test_step", "test"),
    "predict": ("predict_next", "predict_step", "predict"),
}
_MODULE = "[LightningModule]"
_MOST_ACTIONS = 1000

_Handlers = dict[str, tuple[str | tuple[str, ...], Callable[[], None]]]


class _Tap(Tap):
    """Stands in for one method of the Trainer's profiler. Actions are named `[Source]Class.name`."""

    def __init__(self, profiler: Any, method: str, handlers: _Handlers, engine: Engine) -> None:
        self._handlers, self._engine = handlers, engine
        self._names = tuple(handlers)
        self._find: Callable[[str], Callable[[], None] | None] = self._look_up
        # Under manual optimization, hooks fire inside a compiled training_step.
        self._handle_uncompiled = torch.compiler.disable(self._handle)
        super().__init__(profiler, method)

    def __call__(self, action_name: str) -> None:
        self.original(action_name)
        if action_name.endswith(self._names):
            self._handle_uncompiled(action_name)

    def _handle(self, action: str) -> None:
        try:
            if handler := self._find(action):
                handler()
        except Exception as error:
            self._engine.fail("follow Lightning's loop", error)

    def _look_up(self, action: str) -> Callable[[], None] | None:
        entry = self._handlers.get(action.rpartition(".")[2])
        return entry[1] if entry and action.startswith(entry[0]) and action.endswith(self._names) else None


class _QuickTap(_Tap, dict[str, None]):
    """For the default profiler, which does nothing. A step has dozens of actions, and few of them matter.

    It remembers the others as its keys, so that calling it with one runs no Python at all.
    """

    __call__ = dict.__getitem__  # type: ignore[assignment]
    __missing__ = _Tap._handle

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.follow(self._names)

    def follow(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._find = lru_cache(_MOST_ACTIONS)(self._look_up)
        self.clear()

    def _look_up(self, action: str) -> Callable[[], None] | None:
        handler = super()._look_up(action)
        if handler is None and len(self) < _MOST_ACTIONS:
            self[action] = None
        return handler


class LightningSteps:
    def __init__(self, trainer: Any, stage: str, engine: Engine, callback: Any) -> None:
        self._trainer, self._stage, self._engine, self._callback = trainer, stage, engine, callback
        self._batch = "none"  # Then "running" from the batch's start hook, and "done" from its end hook.
        self._optimizing = False
        self._outer: dict[str, str | None] = {}  # The phase that each phase interrupted.
        fetch, step, word = _STAGES[stage]
        starts: _Handlers = {
            fetch: ("[", self._before_fetch),
            "batch_to_device": ("[Strategy]", partial(self._enter, "to_device")),
            f"on_{word}_batch_start": ("[", self._before_batch),
            step: ("[Strategy]", partial(self._enter, "forward")),
            "on_after_backward": ("[", self._after_backward),
            "optimizer_step": ((_MODULE, "optimizer_step"), self._before_optimizer),
            "on_before_optimizer_step": ("[", partial(engine.set_phase, "optimizer")),
            "on_predict_epoch_end": ("[", self.pause),
        }
        stops: _Handlers = {
            fetch: ("[", partial(self._leave, "data")),
            "batch_to_device": ("[Strategy]", partial(self._leave, "to_device")),
            step: ("[Strategy]", partial(self._leave, "forward")),
            "on_before_backward": (_MODULE, partial(self._enter, "backward")),
            "optimizer_step": ((_MODULE, "optimizer_step"), self._after_optimizer),
            f"on_{word}_batch_end": (_MODULE, self._after_batch),
        }
        profiler = trainer.profiler
        patched = vars(profiler).keys() & {"start", "stop"}
        does_nothing = type(profiler).__name__ == "PassThroughProfiler" and not patched
        # Under manual optimization torch.compile traces the taps, and one that changed would make it compile again.
        tap = _QuickTap if does_nothing and trainer.lightning_module.automatic_optimization else _Tap
        self._phases_too = True
        self._for_phases = tuple(starts), tuple(stops)
        self._for_steps = (
            (fetch, f"{callback.state_key}.on_{word}_batch_start", "on_predict_epoch_end"),
            (f"on_{word}_batch_end",),
        )
        self._taps = install_all(
            tap(profiler, method, handlers, engine) for method, handlers in (("start", starts), ("stop", stops))
        )

    def pause(self) -> None:
        """A step that is still open was skipped by a hook that returned -1, or was a fetch that found no batch."""
        with self._engine.attempt("follow Lightning's loop"):
            if self._batch == "done":
                self._end_step()
            self._engine.drop_step(ran=self._batch == "running")
            self._batch = "none"
            self._engine.pause()

    def remove(self) -> None:
        for tap in self._taps:
            tap.remove()

    def _begin_step(self, already_counted: bool = False) -> None:
        if self._batch == "running":  # The step method takes the loader's iterator, and fetches by itself.
            return
        if self._batch == "done":
            self._end_step()
        if self._callback not in self._trainer.callbacks:  # A tuner is making trial runs.
            return
        loop = self._trainer.fit_loop.epoch_loop
        # global_step stands still under accumulation. This count of batches doesn't, and it survives a resume.
        number = loop.batch_progress.total.ready - already_counted if self._stage == "fit" else None
        if number is not None and self._engine.coast_into(number, loop._batches_that_stepped):
            return
        self._engine.begin_step(number, global_step=loop._batches_that_stepped)
        if self._phases_too != self._engine.marking:
            self._phases_too = self._engine.marking
            for tap, names in zip(self._taps, self._for_phases if self._phases_too else self._for_steps, strict=True):
                if isinstance(tap, _QuickTap):
                    tap.follow(names)

    def _end_step(self) -> None:
        self._batch = "none"
        self._engine.end_step()

    def _before_fetch(self) -> None:
        self._begin_step()
        if self._phases_too:
            self._enter("data")

    def _before_batch(self) -> None:
        if not self._engine.in_step or self._batch == "done":
            self._begin_step(already_counted=True)
        self._batch = "running"

    def _after_batch(self) -> None:
        if self._stage == "predict":  # Predictions are copied to the host after this hook.
            self._batch = "done"
        else:
            self._end_step()

    def _enter(self, phase: str) -> None:
        self._outer[phase] = self._engine.phase
        self._engine.set_phase(phase)

    def _leave(self, phase: str) -> None:
        self._engine.set_phase(self._outer.get(phase))

    def _after_backward(self) -> None:
        if self._engine.phase == "backward":
            self._engine.set_phase("optimizer" if self._optimizing else self._outer.get("backward"))

    def _before_optimizer(self) -> None:
        """The optimizer's closure runs forward and backward, so its own phase begins only after them."""
        self._optimizing = True
        self._outer["optimizer"] = self._engine.phase

    def _after_optimizer(self) -> None:
        self._optimizing = False
        self._leave("optimizer")
