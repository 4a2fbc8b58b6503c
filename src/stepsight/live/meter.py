"""`StepMeter`: times a loop's unprofiled steps for the live readings, and counts their samples and tokens."""

from __future__ import annotations

import math
import threading
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from stepsight.capture import device
from stepsight.capture.gpu_clock import Interval, moment
from stepsight.capture.model.batches import BatchCounter
from stepsight.live.run.annotations import listeners
from stepsight.live.run.laps import Event, Moment
from stepsight.system.messages import Warner

LAP_S = 0.2
_MOST_DROPPED_S = 0.05  # In a longer time, the GPU may have done much of the work that earlier steps queued.


@dataclass(slots=True)
class Lap:
    """Some whole steps in a row. `samples` and `tokens` are NaN if a batch had no count."""

    steps: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    samples: float = 0.0
    tokens: float = 0.0
    intervals: list[Interval] = field(default_factory=list)  # Those that are not yet in `seconds`.


class StepMeter:
    """A stopwatch that runs from step to step, and stands still in windows and pauses.

    The CPU can be many steps ahead of the GPU, so the stopwatch is on the GPU's clock, and a lap counts only once the
    GPU has finished it. Only the thread that runs the steps may call it, except for `take` and `spoil_step`.

    Attributes:
        batches: Reads a batch's size. That of a window also knows which unnamed tensor holds the tokens.
        gpus: Those that the job has used.
    """

    def __init__(self, batch_size: int | None, warner: Warner) -> None:
        self.batches = BatchCounter(batch_size)
        self.gpus: list[int] = []
        self._warner = warner
        self._lap, self._lap_ends_at = Lap(), 0.0
        self._on_gpu: deque[Lap] = deque()
        self._finished: deque[Lap] = deque()
        self._start: Any = None  # The moment from which the stopwatch is running.
        self._paused_for: set[str] = set()
        self._is_on = self._is_warm = self._times_this_step = self._is_spoiled = False
        self._samples = self._tokens = self._data_seconds = 0.0  # Of this step.
        self._fetching_since: float | None = None
        # For `drop_step`, by the CPU's clock: how long it has run since the last step ended.
        self._unclaimed_s = self._unclaimed_since = 0.0

    def start(self) -> None:
        self._is_on = True
        listeners[self.note] = threading.get_ident()

    def stop(self) -> None:
        listeners.pop(self.note, None)
        if self._is_on:
            self.drop_step()
            self._end_lap()
        self._is_on = self._is_warm = False

    def take(self) -> list[Lap]:
        """The laps that have been finished since the last call."""
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def begin_step(self) -> None:
        """Call for each step outside a window. A run's first step warms up, and is not timed."""
        self._times_this_step = self._is_warm
        self._samples = self._tokens = 0.0
        if self._start is None and self._times_this_step:
            self._paused_for.clear()
            self._start_watch()

    def set_fetching(self, is_fetching: bool) -> None:
        """Call where the phase `data` begins, and where it ends."""
        now = perf_counter()
        if self._fetching_since is not None and self._start is not None:
            self._data_seconds += now - self._fetching_since
        self._fetching_since = now if is_fetching else None

    def add_batch(self, batch: object) -> None:
        if self._times_this_step and self._start is not None:
            samples, tokens = self.batches.size(batch)
            self._samples += samples or math.nan
            self._tokens += tokens or math.nan

    def end_step(self) -> None:
        if not self._times_this_step:
            self._is_warm, self._fetching_since = self._is_on, None
            return
        if self._is_spoiled:
            self.drop_step()
            return
        lap, now = self._lap, perf_counter()
        lap.steps += 1
        lap.data_seconds += self._data_seconds
        lap.samples += self._samples
        lap.tokens += self._tokens
        self._data_seconds, self._fetching_since = 0.0, None
        self._unclaimed_s, self._unclaimed_since = 0.0, now
        if now >= self._lap_ends_at:
            was_running = self._start is not None
            self._end_lap()
            if was_running:
                self._start_watch()
        self._times_this_step = False

    def drop_step(self) -> None:
        """The time since the last step ended was no step's."""
        self._stop_watch()
        if self.gpus and self._unclaimed_s > _MOST_DROPPED_S:
            self._lap = Lap()
        else:
            self._lap.seconds -= self._unclaimed_s
        self._unclaimed_s, self._times_this_step, self._is_spoiled = 0.0, False, False
        self._data_seconds, self._fetching_since = 0.0, None

    def spoil_step(self) -> None:
        """The job is writing a checkpoint. If that was not announced, its length is unknown, so the step is dropped."""
        if self._start is not None:
            self._is_spoiled = True

    def note(self, noted: Moment) -> None:
        """Takes the start or the end of a phase that the user has annotated."""
        _, event, _ = noted
        if event in (Event.FETCH, Event.FETCHED):
            self.set_fetching(event == Event.FETCH)
        elif event in (Event.VALIDATION, Event.CHECKPOINT):
            self.pause("validation" if event == Event.VALIDATION else "checkpoint")
        else:
            self.resume("validation" if event == Event.VALIDATED else "checkpoint")

    def pause(self, why: str) -> None:
        """Stand still until `resume` is given the same reason, or the next step begins."""
        self._paused_for.add(why)
        self._stop_watch()

    def resume(self, why: str) -> None:
        self._paused_for.discard(why)
        if self._start is None and self._times_this_step and not self._paused_for:
            self._start_watch()

    def _stop_watch(self) -> None:
        start, self._start = self._start, None
        if start is None:
            return
        lap, self._lap = self._lap, Lap()  # With an interval missing, it would be wrong.
        with self._warner.attempt("time the steps"):
            if not device.capturing_graph():
                gpu = next(iter(self.gpus), None)
                lap.intervals.append(Interval(gpu, start, moment(gpu)))
                self._lap = lap
                self._unclaimed_s += perf_counter() - self._unclaimed_since

    def _start_watch(self) -> None:
        with self._warner.attempt("time the steps"):
            if not device.capturing_graph():
                self.gpus = device.in_use()
                self._start, self._unclaimed_since = moment(next(iter(self.gpus), None)), perf_counter()
        self._times_this_step = self._start is not None

    def _end_lap(self) -> None:
        self._stop_watch()
        self._on_gpu.append(self._lap)
        self._lap, self._lap_ends_at, self._unclaimed_s = Lap(), perf_counter() + LAP_S, 0.0
        with self._warner.attempt("time the steps"):
            while self._on_gpu and not device.capturing_graph():
                lap = self._on_gpu.popleft()
                if not all(interval.is_over for interval in lap.intervals):
                    self._on_gpu.appendleft(lap)
                    break
                lap.seconds += sum(interval.ms for interval in lap.intervals) / 1e3
                lap.intervals.clear()
                if lap.steps and lap.seconds > 0:
                    self._finished.append(lap)
