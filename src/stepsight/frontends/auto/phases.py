"""The phases of a loop that marks none."""

from __future__ import annotations

import sys
from functools import partial
from threading import get_ident
from typing import Any

from stepsight.capture.model.calls import Call, Follower, follow_calls, why_calls_are_hidden
from stepsight.capture.model.names import has_parameters
from stepsight.capture.ranges import Closer
from stepsight.frontends.annotation import Annotation
from stepsight.frontends.auto.hooks import NO_BATCH, hooks
from stepsight.frontends.auto.passes import LoaderPasses
from stepsight.session.steps import StepDriver
from stepsight.session.window import Window


class PhaseMarker:
    """Listens to the `hooks`, and tells a driver of the phases in its steps, and of validations.

    `forward` lasts from a call of the model until the backward pass, and so holds the loss. `optimizer` begins as
    the last backward pass before an update ends, and so holds unscaling and clipping. Which pass is the last is known
    from the same optimizer's update before.
    """

    def __init__(self, driver: StepDriver) -> None:
        self.driver = driver
        self.thread = get_ident()
        self.takes_any_thread = False
        self.wants_phases = True
        self.passes = LoaderPasses()
        self.has_trained = False
        self._phase_around_fetch: str | None = None
        self._last_optimizer: int | None = None  # Its id.
        self._backward_passes = 0  # Since that optimizer's update.
        self._passes_until_update: dict[int | None, int] = {}  # For each such optimizer, as they were the last time.
        self._in_update = False
        self._unfollow: Closer | None = None

    def follow_step(self) -> None:
        """Call at a step's edges. Following the model costs each of its layers a little, so only a window does."""
        self.wants_phases = self.driver.marking or not self.driver.ranges.in_step
        if Window.active is None:
            if self._unfollow is not None:
                self.stop_following_model()
        elif self.driver.ranges.in_step:
            self._follow(Follower(self._begin_model, self._awaits_model, self._begin_compiled_function))

    def stop_following_model(self) -> None:
        unfollow, self._unfollow = self._unfollow, None
        if unfollow is not None:
            unfollow()

    def fail(self, error: Exception) -> None:
        self.driver.fail("follow the loop", error)

    def begin_epoch(self, loader: Any) -> None:
        self.passes.begin_epoch(loader.dataset)

    def begin_fetch(self, iterator: Any) -> None:
        self._phase_around_fetch = outer = self.driver.ranges.phase
        if outer == "data":  # `Profiler.steps` is fetching.
            return
        self.passes.begin_fetch(iterator._dataset)
        if self.passes.validating and self.has_trained:
            self.driver.begin_validation()
        else:
            self.driver.end_validation()
            self.driver.set_phase("data")

    def end_fetch(self, batch: object) -> None:
        self.driver.set_phase(self._phase_around_fetch)
        if batch is NO_BATCH:
            self.passes.end_epoch()
            self.driver.end_validation()

    def begin_backward(self) -> None:
        self._train()
        self._set_phase("backward")

    def end_backward(self) -> None:
        self._backward_passes += 1
        is_last = self._backward_passes == self._passes_until_update.get(self._last_optimizer)
        self._set_phase("optimizer" if is_last or self._in_update else None)

    def add_backward_passes(self, count: int) -> None:
        self._train()
        self._backward_passes += count

    def begin_update(self) -> None:
        self._train()
        self._in_update = True
        self._set_phase("optimizer")

    def end_update(self, optimizer: Any) -> None:
        if not (self._in_update or self._backward_passes):  # As where gradients come from `autograd.grad`.
            self._train()
        self._passes_until_update[self._last_optimizer] = self._backward_passes
        self._last_optimizer, self._backward_passes, self._in_update = id(optimizer), 0, False
        self._set_phase(None)

    def _train(self) -> None:
        if self.passes.validating:
            self.driver.end_validation()
        self.passes.train()
        self.has_trained = True

    def _set_phase(self, name: str | None) -> None:
        """A phase that the script annotates is left to it."""
        if self.driver.marking and self.driver.ranges.phase != "data":
            self.driver.set_phase(None if name in Annotation.phases else name)

    def _follow(self, follower: Follower) -> None:
        if self._unfollow is None and "torch" in sys.modules and not why_calls_are_hidden():
            self._unfollow = follow_calls(follower)

    def _awaits_model(self) -> bool:
        step = self.driver.ranges
        is_between_phases = step.in_step and step.phase in (None, "optimizer")
        return is_between_phases and "forward" not in Annotation.phases and self._is_outside_backward()

    def _is_outside_backward(self) -> bool:
        """Checkpointing runs layers again in a backward pass, which has no phase here if the script annotates it."""
        return get_ident() == self.thread and sys.modules["torch"]._C._current_graph_task_id() == -1

    def _begin_model(self, call: Call) -> Closer | None:
        return self._begin_forward() if has_parameters(call.module) else None

    def _begin_compiled_function(self) -> Closer | None:
        """In the optimizer's phase, it is the optimizer's own step."""
        is_optimizer = self.driver.ranges.phase == "optimizer" and hooks.compiled_update is None
        return None if is_optimizer else self._begin_forward()

    def _begin_forward(self) -> Closer | None:
        """With no backward pass to come, it ends with the call."""
        self._set_phase("forward")
        if self.has_trained and sys.modules["torch"].is_grad_enabled():
            return None
        return partial(self._end_phase, "forward")

    def _end_phase(self, name: str) -> None:
        if self.driver.ranges.phase == name:
            self._set_phase(None)
