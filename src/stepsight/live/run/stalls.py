"""Which laps held the job up, judged against the laps around them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from stepsight.live.run.causes import Causes
from stepsight.live.run.laps import BETWEEN, CHECKPOINT, COMPILE, DATA, GC, PAUSED, STEPS, VALIDATION, Lap
from stepsight.summary.run import Stall

_NEIGHBOURS = 20  # On each side.
_FEWEST_ON_A_SIDE = 5
_LEAST_S = 0.1
_LEAST_SHARE_OF_A_STEP = 0.25
_DEVIATIONS = 5  # Median absolute ones, for steps whose length varies anyway.
_PROFILER_S, _PROFILER_STEPS = 1.0, 3  # What being profiled may add to a step.
_UNEXPLAINED = (STEPS, BETWEEN, PAUSED)


class _Kind(NamedTuple):
    """One way to be held up, and the least that counts. With no `cause`, the line stands for it."""

    uses: tuple[str, ...]
    least_s: float
    cause: str | None


_KINDS = (
    _Kind((CHECKPOINT,), _LEAST_S, "saving a checkpoint"),
    _Kind((GC,), _LEAST_S, "gc: Python's garbage collector"),
    _Kind((COMPILE,), _LEAST_S, "compile: compiling the model or a kernel"),
    _Kind((VALIDATION,), 0.25, "an unusually long validation"),
    _Kind((DATA,), 0.25, "waiting for data"),
    _Kind(_UNEXPLAINED, 0.25, None),
)


class Stalls:
    """Judges each lap once enough have followed it. A step that is as long as the later ones is no stall."""

    def __init__(self) -> None:
        self._recent: deque[Lap] = deque(maxlen=2 * _NEIGHBOURS + 1)
        self._causes = Causes()

    def add(self, lap: Lap, on_gpu: bool) -> None:
        recent = self._recent
        recent.append(lap)
        index = len(recent) - 1 - _NEIGHBOURS
        if index >= 0 and recent[index + 1].began - recent[index].began >= _LEAST_S:
            for stall in _stalls_of(list(recent), index, on_gpu):
                self._causes.add(stall)

    def so_far(self, open_laps: Sequence[Lap], on_gpu: bool, finished: bool) -> Causes:
        """With the latest laps too, judged by what is known now."""
        causes, laps = self._causes.copy(), [*self._recent, *open_laps]
        for index in range(max(len(self._recent) - _NEIGHBOURS, 0), len(laps)):
            for stall in _stalls_of(laps, index, on_gpu, is_last=finished and index == len(laps) - 1):
                causes.add(stall)
        return causes


def _stalls_of(laps: list[Lap], index: int, on_gpu: bool, is_last: bool = False) -> Iterator[Stall]:
    lap = laps[index]
    if lap.number is None or (lap_s := sum(lap.seconds.values())) < _LEAST_S:
        return
    sides = _neighbours(laps, index)
    step_s = _usual(sides, (STEPS, BETWEEN, DATA), lap_s)
    for uses, least_s, cause in _KINDS:
        if uses != (CHECKPOINT,) and (lap.is_first or not sides):  # The first step warms up.
            continue
        if cause is None and is_last:  # What follows the last step holds none up.
            uses = (STEPS,)
        if cause is None and lap.is_profiled:
            least_s = _PROFILER_S + _PROFILER_STEPS * step_s
        if (seconds := lap.spent(*uses)) < least_s:
            continue
        least_s = max(least_s, _LEAST_SHARE_OF_A_STEP * step_s, _DEVIATIONS * _deviation(sides, uses))
        if seconds - _usual(sides, uses, seconds) >= least_s:
            use, line = max(uses, key=lap.spent), lap.main_line(*uses)
            yield Stall(
                step=lap.number,
                ms=round(seconds * 1e3, 1),
                cause=cause or line or "unknown",
                part=part_of(use, on_gpu),
                line=line,
            )


def part_of(use: str, on_gpu: bool) -> str:
    """The part of the wall clock that holds a use. A GPU is still at a step's work when the CPU has left the step."""
    if use == BETWEEN and on_gpu:
        return STEPS
    return use if use in (STEPS, DATA, VALIDATION, CHECKPOINT, COMPILE, GC) else "other"


def _neighbours(laps: list[Lap], index: int) -> list[list[Lap]]:
    """Those before a lap and those after it, or all together if either are few."""
    before, after = (
        [lap for lap in side if lap.number is not None and not lap.is_first]
        for side in (laps[max(index - _NEIGHBOURS, 0) : index], laps[index + 1 : index + 1 + _NEIGHBOURS])
    )
    if min(len(before), len(after)) >= _FEWEST_ON_A_SIDE:
        return [before, after]
    return [before + after] if before or after else []


def _usual(sides: list[list[Lap]], uses: tuple[str, ...], most_s: float) -> float:
    """The slower side's mean. Where the CPU runs ahead of the GPU, only a mean is the job's pace.

    A lap counts for at most `most_s`, so that a long stall doesn't hide a shorter one near it.
    """
    return max((fmean(min(lap.spent(*uses), most_s) for lap in side) for side in sides), default=0.0)


def _deviation(sides: list[list[Lap]], uses: tuple[str, ...]) -> float:
    if not (seconds := [lap.spent(*uses) for side in sides for lap in side]):
        return 0.0
    middle = median(seconds)
    return median(abs(each - middle) for each in seconds)
