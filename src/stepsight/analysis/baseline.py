"""The unprofiled steps that were timed before a window, less a stall that came only once."""

from __future__ import annotations

from statistics import fmean, median
from typing import NamedTuple

from stepsight import markers
from stepsight.summary.formats import as_duration, as_ms

_FEWEST_BLOCKS = 4  # With fewer, there is no telling which are the usual ones.
_LEAST_STALL_MS = 20
_ALIKE_WITHIN = 2  # Two steps are alike unless one takes this many times as long as the other.


class UnprofiledSteps(NamedTuple):
    """The mean of the unprofiled steps, and those steps one by one or in equal blocks."""

    step_ms: float | None
    blocks_ms: list[float] | None


def read_baseline(facts: dict[str, str], timed_ms: list[float], notes: list[str]) -> UnprofiledSteps:
    """`facts` are those of the window's marks, and `timed_ms` has the times of its steps.

    A full garbage collection or a checkpoint can take as long as thirty steps. In a mean of ten, that would make the
    job look four times as slow as it is.
    """
    mean_ms = markers.fact(facts, "baseline_ms", float)
    blocks = markers.fact(facts, "baseline_blocks_ms", markers.times)
    if not (mean_ms and blocks and timed_ms) or len(blocks) < _FEWEST_BLOCKS:
        return UnprofiledSteps(mean_ms, blocks)

    others = blocks.copy()
    others.remove(slowest_ms := max(blocks))
    usual_ms = fmean(others)
    steps_per_block = (markers.fact(facts, "baseline_count", int) or len(blocks)) // len(blocks)
    stall_ms = (slowest_ms - usual_ms) * steps_per_block
    stands_out = slowest_ms > _ALIKE_WITHIN * max(others) and stall_ms >= _LEAST_STALL_MS
    if not stands_out or _recurs(stall_ms, usual_ms, facts, timed_ms):
        return UnprofiledSteps(mean_ms, blocks)

    notes.append(
        f"The step time leaves out a stall of {as_duration(stall_ms / 1e3)}, which came once in the unprofiled steps "
        f"and not in the window. With it, their mean is {as_ms(mean_ms)}. If the job stalls often, raise count."
    )
    return UnprofiledSteps(round(usual_ms, 4), others)


def _recurs(stall_ms: float, usual_ms: float, facts: dict[str, str], timed_ms: list[float]) -> bool:
    """Whether the window stalled too, an earlier step stalled likewise, or the stall was a wait for the loader.

    A loader that is too slow stalls once in each round of its workers, and a round can be longer than all these steps.
    """
    step_ms = usual_ms + stall_ms
    least_ms, most_ms = step_ms / _ALIKE_WITHIN, step_ms * _ALIKE_WITHIN
    earlier_ms = markers.fact(facts, "earlier_slowest_ms", markers.times) or []
    fetches_ms = markers.fact(facts, "fetch_ms", markers.times) or []
    return (
        max(timed_ms) > min(least_ms, _ALIKE_WITHIN * median(timed_ms) + _LEAST_STALL_MS)
        or any(least_ms < each < most_ms for each in earlier_ms)  # One that is far slower was warming up.
        or any(each > stall_ms / 2 for each in fetches_ms)
    )
