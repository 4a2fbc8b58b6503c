"""How long each step waits for its batch, and what that says of the loader's workers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stepsight import markers
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.intervals import covering, elapsed, length
from stepsight.analysis.queue import LONG_GAP_NS
from stepsight.analysis.units import ms

_FEWEST_STEPS = 3
_MORE_THAN_NOISE = 1.2
_UNEVEN_BELOW = 0.4  # The least wait in a round of the workers, as a share of the longest.
_HEADROOM = 1.25  # Workers that only just keep up fall behind at each slow batch.
_MOST_WORKERS = 32
_MOST_PREFETCHED = 16


@dataclass(frozen=True)
class Fetches:
    """Times are in ms, for one step."""

    waits: list[float]  # In `data`, for some steps in a row. With no such phase it is one mean.
    fed_ms: float  # A step that didn't have to wait.
    missed_ms: float  # What the steps before the window lost, beyond what the window's own did.

    def batch_ms(self, workers: int) -> float:
        """What one process takes to make a step's input. Workers that are behind make one each in a round of steps."""
        return workers * (self.fed_ms + fmean(self.waits)) if workers else fmean(self.waits)

    def workers_needed(self, workers: int) -> int:
        return max(math.ceil(min(_HEADROOM * self.batch_ms(workers) / self.fed_ms, _MOST_WORKERS)), workers + 1)

    def prefetch_needed(self, workers: int, prefetched: int) -> int:
        """For each worker, the batches in hand that would last through the longest wait."""
        more = math.ceil(min(max(self.waits) / (workers * self.fed_ms), _MOST_PREFETCHED))
        return max(min(prefetched + more, _MOST_PREFETCHED), prefetched)

    def are_uneven(self, workers: int) -> bool | None:
        """Batches come from the workers in turn, so even ones cost each round of steps the same wait.

        None with too few steps to tell.
        """
        if len(self.waits) < workers + 2:
            return None
        rounds = np.convolve(self.waits, np.ones(workers), mode="valid")
        return bool(rounds.min() < _UNEVEN_BELOW * rounds.max())


def fetches_of(facts: Facts, lost_ms: float, workers: int) -> Fetches:
    """`lost_ms` is what waiting cost the window.

    Workers run ahead while the profiler starts, so the window's steps can find batches ready that others wait for.
    The fetches of the steps before it show that.
    """
    summary = facts.summary
    count = summary.steps.count or 1
    lost_ms /= count
    fed_ms = (summary.window_ms or 0) / count - lost_ms
    waits = _waits_in_window(facts) or [lost_ms]
    before = markers.fact(facts.job.recorded, "fetch_ms", markers.times) or []
    missed_ms = 0.0
    if len(before) >= _FEWEST_STEPS and (baseline_ms := summary.steps.baseline_ms):
        whole_rounds = before[len(before) % workers :] if 0 < workers <= len(before) else before
        lost_before_ms = min(fmean(whole_rounds), baseline_ms - fed_ms)
        if lost_before_ms > max(_MORE_THAN_NOISE * lost_ms, ms(LONG_GAP_NS)):
            missed_ms = lost_before_ms - lost_ms
        waits = before if fmean(before) > fmean(waits) / 2 else before + waits
    return Fetches(waits, fed_ms=max(fed_ms, 0.001), missed_ms=missed_ms)


def _waits_in_window(facts: Facts) -> list[float]:
    if facts.scope is None or (steps := facts.scope.step_ranges) is None:
        return []
    process, ranges = steps["process"].iloc[0], facts.scope.counted.ranges
    data = covering(ranges[(ranges["name"] == "data") & (ranges["process"] == process)])
    if not length(data):
        return []
    own = steps[steps["process"] == process]
    return [float(ns) / 1e6 for ns in elapsed(data, own["end"].to_numpy()) - elapsed(data, own["start"].to_numpy())]
