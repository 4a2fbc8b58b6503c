"""Finding steps and phases in a Lightning loop.

Lightning fetches a batch and copies it to the device before any callback hook runs. The Trainer's profiler is told
of both, and of every hook, so its `start` and `stop` are patched. The profiler itself keeps working.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from stepsight.frontends.patches import MethodPatch, install_all
from stepsight.session.steps import StepDriver

# For each stage: its fetch, its step, and the word in its batch hooks.
_STAGES = {
    "fit": ("train_dataloader_next", "training_step", "train"),
    "validate": ("val_next", "validation_step", "validation"),
    "test": ("test_next", "test_step", "test"),
    "predict": ("predict_next", "predict_step", "predict"),
}
_CHECKPOINT = "save_checkpoint"
_FOLLOW = "follow Lightning's loop"
_MODULE, _STRATEGY = "[LightningModule]", "[Strategy]"


class _Handler(NamedTuple):
    """What to do at an action. Actions are named `[Source]Class.name`, and `source` is how the name has to start."""

    run: Callable[[], None]
    source: str | tuple[str, ...] = "["


class _ProfilerPatch(MethodPatch):
    """Stands in for `start` or `stop` of the Trainer's profiler. It handles the actions that end in one of `names`."""

    def __init__(self, profiler: Any, method: str, handlers: dict[str, _Handler], driver: StepDriver) -> None:
        super().__init__(profiler, method)
        self.names = tuple(handlers)
        self._handlers, self._driver = handlers, driver
        # Under manual optimization, hooks fire inside a compiled training_step.
        self._handle_uncompiled = self._dispatch = torch.compiler.disable(self._handle)

    def listen(self, names: tuple[str, ...], *, has_phases: bool) -> None:
        """Only a phase can begin in compiled code, and keeping the compiler away takes microseconds."""
        self.names, self._dispatch = names, self._handle_uncompiled if has_phases else self._handle

    def __call__(self, action_name: str) -> None:
        self.original(action_name)
        if action_name.endswith(self.names):
            self._dispatch(action_name)

    def _handle(self, action: str) -> None:
        try:
            handler = self._handlers.get(action.rpartition(".")[2])
            if handler is not None and action.startswith(handler.source):
                handler.run()
        except Exception as error:
            self._driver.fail(_FOLLOW, error)


class _Shortcut(MethodPatch):
    """Stands in for `profile` of Lightning's default profiler, which does nothing but call `start` and `stop`.

    A step has dozens of actions. Those that neither patch handles skip both, or they would slow a launch-bound step.
    """

    def __init__(self, profiler: Any, start: _ProfilerPatch, stop: _ProfilerPatch) -> None:
        super().__init__(profiler, "profile")
        self._start, self._stop = start, stop

    def __call__(self, action_name: str) -> Any:
        if action_name.endswith(self._start.names) or action_name.endswith(self._stop.names):
            return self.original(action_name)
        return nullcontext(action_name)


class LightningSteps:
    """Turns the actions of one Trainer's loop into a driver's steps and phases, until `remove` is called."""

    def __init__(self, trainer: Any, stage: str, driver: StepDriver, callback: Any) -> None:
        self._trainer, self._stage, self._driver, self._callback = trainer, stage, driver, callback
        self._batch = "none"  # Then "running" from the batch's start hook, and "done" from its end hook.
        self._optimizing = False
        self._outer: dict[str, str | None] = {}  # The phase that each phase interrupted.
        fetch, step, word = _STAGES[stage]
        starts = {
            fetch: _Handler(self._before_fetch),
            "batch_to_device": _Handler(partial(self._enter, "to_device"), _STRATEGY),
            f"on_{word}_batch_start": _Handler(self._before_batch),
            step: _Handler(partial(self._enter, "forward"), _STRATEGY),
            "on_after_backward": _Handler(self._after_backward),
            "optimizer_step": _Handler(self._before_optimizer, (_MODULE, "optimizer_step")),
            "on_before_optimizer_step": _Handler(partial(driver.set_phase, "optimizer")),
            "on_predict_epoch_end": _Handler(self.pause),
            _CHECKPOINT: _Handler(driver.begin_checkpoint, _CHECKPOINT),
        }
        stops = {
            fetch: _Handler(partial(self._leave, "data")),
            "batch_to_device": _Handler(partial(self._leave, "to_device"), _STRATEGY),
            step: _Handler(partial(self._leave, "forward"), _STRATEGY),
            "on_before_backward": _Handler(partial(self._enter, "backward"), _MODULE),
            "optimizer_step": _Handler(self._after_optimizer, (_MODULE, "optimizer_step")),
            f"on_{word}_batch_end": _Handler(self._after_batch, _MODULE),
            _CHECKPOINT: _Handler(driver.end_checkpoint, _CHECKPOINT),
        }
        self._names_with_phases = tuple(starts), tuple(stops)
        self._names_without_phases = (
            (fetch, f"{callback.state_key}.on_{word}_batch_start", "on_predict_epoch_end", _CHECKPOINT),
            (fetch, f"on_{word}_batch_end", _CHECKPOINT),
        )
        self._start = _ProfilerPatch(trainer.profiler, "start", starts, driver)
        self._stop = _ProfilerPatch(trainer.profiler, "stop", stops, driver)
        patches: list[MethodPatch] = [self._start, self._stop]
        if _does_nothing(trainer.profiler) and trainer.lightning_module.automatic_optimization:
            patches.append(_Shortcut(trainer.profiler, self._start, self._stop))
        self._patches = install_all(patches)

    def pause(self) -> None:
        """A step that is still open was skipped by a hook that returned -1, or was a fetch that found no batch."""
        with self._driver.attempt(_FOLLOW):
            if self._batch == "done":
                self._end_step()
            self._driver.drop_step(ran=self._batch == "running")
            self._batch = "none"
            self._driver.pause()

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()

    def _begin_step(self, already_counted: bool = False) -> None:
        if self._batch == "running":  # The step method takes the loader's iterator, and fetches by itself.
            return
        if self._batch == "done":
            self._end_step()
        if self._callback not in self._trainer.callbacks:  # A tuner is making trial runs.
            return
        loop, number = self._trainer.fit_loop.epoch_loop, None
        if self._stage == "fit":
            # global_step stands still under accumulation. This count of batches doesn't, and it survives a resume.
            number = loop.batch_progress.total.ready
            if already_counted:
                number -= 1
            if self._driver.begin_idle_step(number, loop._batches_that_stepped):
                return
        self._driver.begin_step(number, global_step=loop._batches_that_stepped)
        # Under manual optimization torch.compile traces the patches, and would compile again if their names changed.
        if self._trainer.lightning_module.automatic_optimization:
            marking = self._driver.marking
            starts, stops = self._names_with_phases if marking else self._names_without_phases
            self._start.listen(starts, has_phases=marking)
            self._stop.listen(stops, has_phases=marking)

    def _end_step(self) -> None:
        self._batch = "none"
        self._driver.end_step()

    def _before_fetch(self) -> None:
        self._begin_step()
        self._outer["data"] = self._driver.ranges.phase
        self._driver.set_phase("data")

    def _before_batch(self) -> None:
        if not self._driver.ranges.in_step or self._batch == "done":
            self._begin_step(already_counted=True)
        self._batch = "running"

    def _after_batch(self) -> None:
        if self._stage == "predict":  # Predictions are copied to the CPU after this hook.
            self._batch = "done"
        else:
            self._end_step()

    def _enter(self, phase: str) -> None:
        self._outer[phase] = self._driver.ranges.phase
        self._driver.set_phase(phase)

    def _leave(self, phase: str) -> None:
        self._driver.set_phase(self._outer.get(phase))

    def _after_backward(self) -> None:
        if self._driver.ranges.phase == "backward":
            self._driver.set_phase("optimizer" if self._optimizing else self._outer.get("backward"))

    def _before_optimizer(self) -> None:
        """The optimizer's closure runs forward and backward, so its own phase begins only after them."""
        self._optimizing = True
        self._outer["optimizer"] = self._driver.ranges.phase

    def _after_optimizer(self) -> None:
        self._optimizing = False
        self._leave("optimizer")


def _does_nothing(profiler: Any) -> bool:
    """Whether it is Lightning's default, and no other library has patched it."""
    return type(profiler).__name__ == "PassThroughProfiler" and not vars(profiler).keys() & {"start", "stop", "profile"}
