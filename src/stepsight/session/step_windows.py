"""Which of a loop's steps get a window, and with what baseline."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

from stepsight.capture import device
from stepsight.capture.loaders import Loaders
from stepsight.capture.model.recorder import ModelRecorder
from stepsight.session.baseline import Baseline
from stepsight.session.loop_window import LoopWindow
from stepsight.session.ranks import NullBackend, Ranks, RankWindow
from stepsight.session.session import Session
from stepsight.session.window import ANOTHER_WINDOW, Window
from stepsight.system.messages import attempt_quietly


class StepWindows:
    """Opens and closes a session's windows for a `StepDriver`, as the schedule and the triggers ask.

    Attributes:
        ranks: This process's place in the job. The driver sets it at a run's first step.
        first_number: The number of the first step that the driver saw, which is not zero in a resumed job.
        unscheduled: Coming steps that are in neither a window nor its baseline.
    """

    def __init__(
        self,
        stage: str | None,
        torch_reserved: bool,
        model: Any,
        setup: Mapping[str, object],
        attempt: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """`attempt` keeps a failure of its block from the job. Call `use` before anything else."""
        self._stage, self._torch_reserved, self._attempt = stage, torch_reserved, attempt
        self._model, self._setup = model, setup
        self.loaders = Loaders()
        self.ranks = Ranks(0, 1, [0])
        self.first_number: int | None = None
        self._last_tried: range | None = None  # The latest scheduled window, whether or not it was recorded.

    def use(self, session: Session) -> None:
        """Start with a new session. A forked child does, and keeps only its place in the schedule."""
        self._session = session
        self.baseline = Baseline()
        self.unscheduled = range(0)

    @property
    def window(self) -> LoopWindow | None:
        """The open window."""
        return cast("LoopWindow | None", self._session.window)

    def follow_schedule(self, number: int, global_step: int) -> None:
        """At the start of a step, close, resume or open a window, or else time the step for the baseline."""
        session, schedule = self._session, self._session.schedule
        if not (self.ranks.is_first or self.ranks.records):
            self.unscheduled = range(sys.maxsize)
            session.triggers.poll()
            return
        if (window := self.window) is not None:
            if number in window.steps or (window.awaits_detail and not self._begins_next_window(number)):
                window.begin_step(number)
                return
            self.close("the next window began" if window.awaits_detail else "a step was cut short")
        if session.results.pending or session.live.readings:
            self.deliver()
        session.triggers.poll()
        if number in self.unscheduled and session.triggers.reason is None:
            return
        scheduled, self.unscheduled = schedule.upcoming(number), schedule.unscheduled_from(number)
        on_demand = range(number, number + session.settings.count)
        if trigger := self._take_trigger(on_demand, scheduled):
            self._last_tried = schedule.last_overlapping(on_demand)  # The triggered window takes its place.
            self._open(on_demand, number, global_step, trigger)
        elif scheduled is None or scheduled == self._last_tried:
            return
        elif number in scheduled:
            self._last_tried = scheduled
            self._open(scheduled, number, global_step, trigger=None)
        elif not session.results.pending and number in schedule.baseline(scheduled, self.first_number or 0):
            self.baseline.begin_step()  # While the last window is being stopped and analysed, no step is unprofiled.

    def _begins_next_window(self, number: int) -> bool:
        scheduled = self._session.schedule.upcoming(number)
        return scheduled is not None and scheduled != self._last_tried and number in scheduled

    def _take_trigger(self, on_demand: range, scheduled: range | None) -> str | None:
        """The other ranks can't be told of a trigger, so it gives way to a window that they are about to record."""
        reason = self._session.triggers.take()
        overlaps = self.ranks.merges and scheduled is not None and scheduled.start < on_demand.stop
        return None if overlaps or not self.ranks.is_first or self._session.settings.stop_after_window else reason

    def _open(self, steps: range, number: int, global_step: int, trigger: str | None) -> None:
        session = self._session
        was_owed, session.window_is_owed = session.window_is_owed, False  # If it fails to open, a warning says why.
        if Window.active is not None:
            session.warner.warn(ANOTHER_WINDOW)
            return
        with self._attempt("record a window"):
            self._start_recording(steps, number, global_step, trigger)
            session.window_is_owed = was_owed

    def _start_recording(self, steps: range, number: int, global_step: int, trigger: str | None) -> None:
        session, ranks, baseline = self._session, self.ranks, self.baseline
        session.live.meter.pause("window")
        if ranks.is_first:
            session.prepare_trackers()
        if ranks.records or trigger:
            backend = session.choose_backend(torch_reserved=self._torch_reserved, many_ranks=ranks.merges)
        else:
            backend = NullBackend(session.launch)
        device.synchronize()
        cpu_clock_ms = baseline.cpu_clock_ms(session.triggers.baseline_limit) if trigger else None
        loader_facts = baseline.fetch_facts
        with attempt_quietly("describe the loader"):
            loader_facts |= self.loaders.facts()
        is_new = baseline.update(cpu_clock_ms)
        facts = {"stage": self._stage, "global_step": global_step, **baseline.facts, **ranks.facts}

        def start() -> LoopWindow:
            remaining = range(number, steps.stop)
            model = ModelRecorder(backend, self._model, session.settings.batch_size)
            if ranks.merges and not trigger:
                return RankWindow(backend, remaining, session.out_dir, facts, model, ranks, scheduled_start=steps.start)
            return LoopWindow(backend, remaining, session.out_dir, facts, model)

        if cpu_clock_ms:
            trigger = f"{trigger} Its unprofiled step time is from the CPU's clock."
        window = session.open_window(start, trigger=trigger, new_baseline=is_new)
        window.job_facts |= {**self._setup, **loader_facts}
        if baseline.step_ms and not is_new:
            window.notes.append("The windows are close together, so the unprofiled step time is an earlier window's.")
        if number > steps.start:
            window.notes.append(f"The run resumed inside the window, so step {number} includes its warm-up.")

    def close(self, why: str = "a step was cut short") -> None:
        window = cast(LoopWindow, self._session.close_window(why))
        self._session.live.meter.batches = window.model.batches
        if window.shared_folder is not None and window.has_steps and self.ranks.is_first:
            with self._session.warner.attempt("merge the ranks' windows"):
                self._session.results.gather(window.shared_folder, self.ranks.chosen)
        self.deliver()

    def close_for_pause(self, why: str) -> None:
        """A window that has had no step yet opens again after the pause."""
        if self.window is not None and not self.window.has_steps and not self.ranks.merges:
            self._last_tried = None
        self.close(why)

    def deliver(self, timeout_s: float = 0) -> None:
        if self._session.deliver(timeout_s):
            self.baseline.pause()  # The time that logging took is not the job's.
            self._session.live.meter.drop_step()
        self._session.release_sigterm_if_idle()

    def warn_if_no_window(self, steps_run: int, *, advise: bool) -> None:
        session, first = self._session, self.first_number or 0
        if not session.window_is_owed:
            return
        session.window_is_owed = False
        if steps := session.schedule.upcoming(first):
            cause = f"{self._stage or 'the run'} ended after {steps_run} steps, before its window at step {steps.start}"
            session.launch.replies.explained()
            session.warner.warn(f"nothing was recorded: {cause}.{' Lower skip.' if advise else ''}")
