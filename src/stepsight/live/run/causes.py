"""A run's stalls by their cause, in bounded memory, and which causes are the job's routine."""

from __future__ import annotations

from itertools import pairwise, zip_longest
from statistics import median, mode
from typing import NamedTuple

from stepsight.live.run.laps import CHECKPOINT, COMPILE, DATA, GC, VALIDATION
from stepsight.summary.formats import as_duration
from stepsight.summary.run import Stall

MOST_STALLS = 20
_MOST_CAUSES, _MOST_NOTES = 100, 2
_KEPT = 16  # Of one cause's worst stalls, and of its latest.
_FEWEST_REPEATS, _FEWEST_UNEVEN_REPEATS = 3, 8
_SHORT_CYCLE = 32  # In steps, as of gradient accumulation, or of a loader's workers.
_LOGGING_CYCLE = 128  # On a GPU, a wait that comes this regularly is for the work that the CPU has queued,
_QUEUED_MS = 5000  # and so is a rarer one that is no longer than this.


class _Cause(NamedTuple):
    """The stalls that have one cause."""

    times: int = 0
    worst: tuple[Stall, ...] = ()
    latest: tuple[Stall, ...] = ()

    @property
    def usual_ms(self) -> float:
        return median(stall.ms for stall in self.latest)

    def cycle(self, steps: int, on_gpu: bool) -> int | None:
        """Every how many steps it comes, if it is part of how the job runs."""
        part = self.worst[0].part
        if part in (CHECKPOINT, COMPILE, GC, VALIDATION) or self.times < _FEWEST_REPEATS:
            return None
        if self.times >= _FEWEST_UNEVEN_REPEATS and steps <= self.times * _SHORT_CYCLE:
            return max(round(steps / self.times), 1)
        gaps = [later.step - earlier.step for earlier, later in pairwise(self.latest)]
        cycle = mode(gaps)
        if cycle < 2 or gaps.count(cycle) <= len(gaps) / 2 or self.times * cycle < steps / 2:
            return None
        waits_for_gpu = on_gpu and part != DATA and (cycle <= _LOGGING_CYCLE or self.usual_ms <= _QUEUED_MS)
        return cycle if cycle <= _SHORT_CYCLE or waits_for_gpu else None

    def listed(self, steps: int, on_gpu: bool) -> list[Stall]:
        """Of what is routine, only a time that is twice the usual one is a stall."""
        if self.worst[0].part == VALIDATION or self.cycle(steps, on_gpu):
            return [stall for stall in self.worst if stall.ms >= 2 * self.usual_ms]
        return list(self.worst)


class Causes:
    """Keeps the worst stalls of the worst causes."""

    def __init__(self) -> None:
        self._causes: dict[str, _Cause] = {}

    def copy(self) -> Causes:
        other = Causes()
        other._causes = dict(self._causes)
        return other

    def add(self, stall: Stall) -> None:
        times, worst, latest = self._causes.get(stall.cause, _Cause())
        worst = tuple(_longest_first([*worst, stall])[:_KEPT])
        self._causes[stall.cause] = _Cause(times + 1, worst, (*latest, stall)[-_KEPT:])
        if len(self._causes) > _MOST_CAUSES:
            del self._causes[min(self._causes, key=lambda name: self._causes[name].worst[0].ms)]

    def worst(self, steps: int, on_gpu: bool) -> list[Stall]:
        """Each cause's worst is chosen before any cause's second, so that hourly checkpoints hide nothing."""
        rounds = zip_longest(*(cause.listed(steps, on_gpu) for cause in self._causes.values()))
        chosen = [stall for each in rounds for stall in _longest_first([stall for stall in each if stall])]
        return _longest_first(chosen[:MOST_STALLS])

    def notes(self, steps: int, on_gpu: bool) -> list[str]:
        """On the routine waits that take the most time."""
        causes = sorted(self._causes.items(), key=lambda item: -item[1].times * item[1].usual_ms)
        return [
            f"Regular pauses, not listed as stalls: {as_duration(cause.usual_ms / 1e3)} every {cycle} steps, {name}."
            for name, cause in causes
            if (cycle := cause.cycle(steps, on_gpu))
        ][:_MOST_NOTES]


def _longest_first(stalls: list[Stall]) -> list[Stall]:
    return sorted(stalls, key=lambda stall: -stall.ms)
