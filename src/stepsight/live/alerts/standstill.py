"""`Standstill`: notices a loop that has been at one thing for too long, while it still is."""

from __future__ import annotations

import math

from stepsight.live.alerts.alert import STALLED, Alert
from stepsight.live.run.laps import BETWEEN, CHECKPOINT, COMPILE, DATA, STEPS, VALIDATION, Lap
from stepsight.summary.formats import as_duration, as_ms

_WARM_UP_STEPS = 3
_TIMES_THE_LONGEST = 3
_PATIENCE = 10  # The limit is so many times longer where a long wait is likely, and its length is not known.
_FIRST_TIME = {VALIDATION: math.inf, CHECKPOINT: _PATIENCE, COMPILE: _PATIENCE}
# stepsight's own work is not among these, nor is the time outside the loop, where a job may do anything.
_DOING = {
    STEPS: "Step {} has been running",
    BETWEEN: "Since step {}, the job has begun no other",
    DATA: "At step {}, the job has been waiting for data",
    VALIDATION: "At step {}, the job has been validating",
    CHECKPOINT: "At step {}, the job has been saving a checkpoint",
    COMPILE: "At step {}, the job has been compiling",
}


class Standstill:
    """Times each spell, in which the job stays in one step and at one use, against the longest earlier one.

    Attributes:
        is_reported: Set by the caller. It is cleared when the job moves on.
    """

    def __init__(self, after_s: float) -> None:
        self.is_reported = False
        self._after_s = after_s
        self._lap, self._use = Lap(None, 0), STEPS
        self._steps = 0  # How many the job had completed when the spell began.
        self._since = self._spell_s = 0.0
        self._longest_s: dict[str, float] = {}  # By use, of the spells that were no stall.

    def add(self, now: float, lap: Lap, use: str, steps: int) -> None:
        if lap is not self._lap or use != self._use:
            self._end_spell()
            self._lap, self._use, self._since, self._steps = lap, use, now, steps
        self._spell_s = now - self._since

    def alert(self, line: str | None, usual_step_s: float | None) -> Alert | None:
        if self.is_reported or self._spell_s < self._limit_s():
            return None
        text = f"{_DOING[self._use].format(self._lap.number)} for {as_duration(self._spell_s)}."
        if self._use in _FIRST_TIME and self._use in self._longest_s:
            text += f" That took at most {as_duration(self._longest_s[self._use])} before."
        elif usual_step_s is not None:
            text += f" A usual step takes {as_ms(usual_step_s * 1e3)}."
        if line is not None:
            text += f" The job stands at {line}."
        return Alert(STALLED, text)

    def _end_spell(self) -> None:
        lap, use = self._lap, self._use
        # The first step is longer than any other, but each epoch may start its loader as slowly.
        is_typical = lap.number is not None and not (use == STEPS and (lap.is_first or lap.is_profiled))
        if is_typical and self._spell_s < self._limit_s():
            self._longest_s[use] = max(self._longest_s.get(use, 0), self._spell_s)
        self.is_reported = False

    def _limit_s(self) -> float:
        if self._use not in _DOING or self._steps < _WARM_UP_STEPS:
            return math.inf
        if self._use in self._longest_s:
            limit_s = max(self._after_s, _TIMES_THE_LONGEST * self._longest_s[self._use])
        else:
            limit_s = self._after_s * _FIRST_TIME.get(self._use, 1)
        return limit_s * _PATIENCE if self._lap.is_profiled else limit_s
