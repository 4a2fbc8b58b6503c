"""Cutting a run into spans that follow each other with no gap."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stepsight.live.reading import Activity, Reading, StepFigures, merge

TICK_S = 0.21  # Not a round number, so that the clock's polls don't keep time with the job.
SHORTEST_S = 1  # The counters lag, so a shorter span would be far off.


class Moment(NamedTuple):
    """A point in the run, by the clocks and by the running step."""

    clock: float  # Monotonic seconds.
    unix_time: float
    step: int
    global_step: int


class Spans:
    """Publishes a reading for every `every_s` seconds.

    A finished span is held back for a moment: if the run ends then, the short remainder joins it.
    """

    def __init__(
        self,
        take_counters: Callable[[], dict[str, Activity]],
        publish: Callable[[Reading], None],
        every_s: float,
        now: Moment,
        take_steps: Callable[[], StepFigures] = StepFigures,
    ) -> None:
        """`take_counters` and `take_steps` each give their figures since the last call."""
        self._take_counters, self._take_steps = take_counters, take_steps
        self._publish, self._every_s = publish, every_s
        self._began = now
        self._held: Reading | None = None

    def advance(self, now: Moment) -> None:
        age = now.clock - self._began.clock
        if age >= SHORTEST_S:
            self._release()
        if age >= self._every_s:
            self._held = self._cut(now)

    def finish(self, now: Moment) -> None:
        if now.clock - self._began.clock >= SHORTEST_S:
            self._release()
            self._held = self._cut(now)
        elif self._held is not None:
            self._held = merge([self._held, self._cut(now)])
        self._release()

    def _cut(self, now: Moment) -> Reading:
        began, self._began = self._began, now
        steps = self._take_steps()
        gpus = {uuid: activity for uuid, activity in self._take_counters().items() if activity != Activity()}
        return Reading(gpus, now.clock - began.clock, began.step, now.step, now.global_step, now.unix_time, steps)

    def _release(self) -> None:
        held, self._held = self._held, None
        if held is not None and not held.is_empty:
            self._publish(held)
