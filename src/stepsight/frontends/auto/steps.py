"""The steps of a loop that marks none."""

from __future__ import annotations

import sys
import time
from threading import get_ident
from typing import Any

from stepsight.capture import device
from stepsight.capture.model.calls import Call, Follower, compiler_is_tested
from stepsight.capture.model.names import has_parameters
from stepsight.frontends.auto.graphs import GraphReplays
from stepsight.frontends.auto.hooks import NO_BATCH, hooks
from stepsight.frontends.auto.phases import PhaseMarker
from stepsight.session.steps import StepDriver


class StepFinder(PhaseMarker):
    """Also tells the driver where steps begin and end. A step is one update by each of the loop's optimizers.

    A step that has fetched from a DataLoader ends at the first fetch after its update, so that it holds the whole
    body of the loop. Any other ends with the update itself. A step is begun on trust, and is dropped if it turns out to
    be a validation or the end of an epoch.
    """

    def __init__(self, driver: StepDriver) -> None:
        super().__init__(driver)
        self.takes_any_thread = True  # Until a step begins. The optimizer may have been made on another thread.
        self.steps_done = 0
        self._optimizers: set[int] = set()  # The ids of those that have made an update.
        self._closing_optimizer: int | None = None  # The one whose update is the last of a step.
        self._loop_fetches = False  # Whether the latest step that ended did.
        self._last_step_s = 0.0
        self._replays: GraphReplays | None = None
        self._reset_step()

    def _reset_step(self) -> None:
        self._has_fetched = self._has_work = False
        self._updated: set[int] = set()
        self._began = self._updated_at = time.perf_counter()

    def await_first_step(self) -> None:
        """With no DataLoader, only a call of the model shows that the first step has begun."""
        if compiler_is_tested():  # That call is often the one that compiles.
            self._follow(Follower(self._begin_at_model, self._could_begin, self._begin_first_step))

    def finish(self) -> None:
        """The run is ending. After a `break`, no fetch has ended the last step."""
        hooks.catch_up()
        if not self._updated:
            self.driver.drop_step(ran=self._has_work)
        elif (since_update := time.perf_counter() - self._updated_at) < self._last_step_s:
            self._end_step()
        else:
            self._reset_step()
            self.driver.end_step_late(since_update)
        self.stop_following_model()

    def begin_epoch(self, loader: Any) -> None:
        if self._updated:
            self._end_step()
        super().begin_epoch(loader)
        if self.passes.validating:
            self._validate()
            return
        if self._has_fetched and not self._has_work:  # Those batches were not trained on.
            self._drop_step()
        self.driver.use_loader(loader)
        self._begin_step()
        self.driver.set_phase("data")  # The loader starts its workers.

    def begin_fetch(self, iterator: Any) -> None:
        if self._updated:
            self._end_step()
        self.passes.begin_fetch(iterator._dataset)
        if self.passes.validating:
            self._validate()
            return
        self._begin_step()
        self._has_fetched = True
        self._phase_around_fetch = "forward" if self.driver.ranges.phase == "forward" else None
        self.driver.set_phase("data")

    def end_fetch(self, batch: object) -> None:
        self.driver.set_phase(self._phase_around_fetch)
        if batch is not NO_BATCH:
            self.driver.count_batch(batch)
            return
        self.passes.end_epoch()
        if self.passes.validating:
            self._validate()
            self.driver.end_validation()
            if self.steps_done and not self._loop_fetches:
                self._begin_step()
        elif not self._has_work and self.passes.reads_ahead == 1:  # Or else its last batch is yet to be used.
            self._drop_step()

    def end_update(self, optimizer: Any) -> None:
        super().end_update(optimizer)
        if device.capturing_graph():
            self._replays = self._replays or GraphReplays(self, self._count_replayed_update)
            self._replays.add_update(id(optimizer))
        else:
            self._count_update(id(optimizer))

    def _count_replayed_update(self, key: int) -> None:
        self._train()
        self._count_update(key)

    def _count_update(self, key: int) -> None:
        """`key` is the optimizer's id."""
        is_new, repeats = key not in self._optimizers, key in self._updated
        self._optimizers.add(key)
        self._updated.add(key)
        self._updated_at = time.perf_counter()
        if is_new or repeats:
            self._closing_optimizer = key
        if is_new and self.steps_done == 1:  # The first step had more optimizers than the one with which it ended.
            self._drop_step()
            self._begin_step()
        # The first step can't tell a loop over a loader from one that uses a single batch again and again.
        elif repeats or (key == self._closing_optimizer and not (self._has_fetched and self.steps_done)):
            self._end_step()
            self._begin_step()

    def _train(self) -> None:
        super()._train()
        self._begin_step()
        self._has_work = True

    def _could_begin(self) -> bool:
        return bool(sys.modules["torch"].is_grad_enabled())

    def _begin_at_model(self, call: Call) -> None:
        if has_parameters(call.module):
            self._begin_first_step()

    def _begin_first_step(self) -> None:
        self.thread = get_ident()
        self._begin_step()
        self._set_phase("forward")

    def _begin_step(self) -> None:
        if self.driver.ranges.in_step:
            return
        if not self.steps_done:
            self.takes_any_thread = False
            self.stop_following_model()
        self.driver.begin_next_step()
        self._reset_step()
        self.follow_step()

    def _end_step(self) -> None:
        self.steps_done += 1
        self._loop_fetches, self._last_step_s = self._has_fetched, time.perf_counter() - self._began
        self._reset_step()
        self.driver.end_step()

    def _drop_step(self) -> None:
        self._reset_step()
        self.driver.drop_step(ran=False)
        self.follow_step()

    def _validate(self) -> None:
        self.driver.begin_validation()
        if self.driver.ranges.in_step:
            self.driver.use_loader(None)
            self._drop_step()
        self.driver.pause()
        self.driver.check_pause()
        self.follow_step()
