"""How far a figure would move if its window were recorded again."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepsight.summary.comparison import Change

FALSE_ALARMS = 0.05  # For the headline, and for each table as a whole.

_MAX_BLOCKS = 20
_MAX_FREEDOM = 200
_Z = 1.96
_SD_PER_MEDIAN_DEVIATION = 1.4826  # In a normal distribution.


class Sampling:
    """A window's steps as a sample. Steps of different `kinds` differ by design, which is not noise."""

    def __init__(self, kinds: NDArray[np.int64]) -> None:
        _, self._kinds, self._sizes = np.unique(kinds, return_inverse=True, return_counts=True)
        self.count = len(kinds)
        # Neighbouring steps are slow together, so a long window's sample is of blocks of steps.
        self._blocks = min(self.count, _MAX_BLOCKS)
        self._block_of = np.arange(self.count) * self._blocks // self.count
        self.freedom = min(self._blocks - 1, self.count - len(self._sizes))

    def error_pct(self, values: NDArray[Any]) -> float | None:
        """The standard error of the values' mean, in percent of it."""
        if not self.freedom or not (total := float(values.sum())):
            return None
        residuals = values - (np.bincount(self._kinds, values) / self._sizes)[self._kinds]
        squares = float((np.bincount(self._block_of, residuals) ** 2).sum())
        return round(100 * math.sqrt(squares * self._blocks / self.freedom) / total, 4)


def median_error_pct(values: NDArray[Any], together: float) -> float | None:
    """The standard error of a median, from the values that bracket it, so that one slow call doesn't widen it.

    Calls that are open `together` wait for the same things, and so count as one.
    """
    count, median = len(values), float(np.median(values))
    if count < 2 or not median:
        return None
    ordered, outside = np.sort(values), max(round((count + 1) / 2 - _Z * math.sqrt(count) / 2) - 1, 0)
    errors_apart = 2 * (count - 1 - 2 * outside) / math.sqrt(count + 1)
    error = float(ordered[-1 - outside] - ordered[outside]) / errors_apart
    return round(100 * error * math.sqrt(max(together, 1)) / median, 4)


def typical_scatter_pct(values: list[float]) -> float | None:
    """The standard deviation that the values' median deviation implies, in percent. One odd value doesn't widen it."""
    if len(values) < 2 or not (median := float(np.median(values))) > 0:
        return None
    return 100 * _SD_PER_MEDIAN_DEVIATION * float(np.median(np.abs(np.array(values) - median))) / median


class Estimate(NamedTuple):
    """A time, with its standard error if that is known."""

    ms: float
    error_pct: float | None = None
    freedom: int = 0

    @property
    def variance(self) -> float | None:
        if not self.ms:
            return 0
        if self.error_pct is None or self.freedom < 1:
            return None
        error = self.ms * self.error_pct / 100
        return error * error


def judge(before: Estimate, after: Estimate, drift_pct: float, tests: int = 1, least_ms: float = 0) -> Change:
    """Welch's interval, widened by drift between runs, and for being one of several `tests`."""
    known = [(each.variance, each.freedom) for each in (before, after) if each.variance]
    scatter, variance = 0.0, sum(part for part, _ in known)
    if 0 < variance < math.inf:
        freedom = 1 / sum((part / variance) ** 2 / min(own, _MAX_FREEDOM) for part, own in known)
        scatter = critical_t(int(freedom + 1e-9), FALSE_ALARMS / tests) * math.sqrt(variance)
    noise = max(math.hypot(scatter, min(before.ms, after.ms) * drift_pct / 100), least_ms)
    difference = after.ms - before.ms
    direction: Literal["slower", "faster"] = "slower" if difference > 0 else "faster"
    return Change(
        before_ms=round(before.ms, 6),
        after_ms=round(after.ms, 6),
        change_ms=round(difference, 6),
        change_pct=round(100 * difference / before.ms, 4) if before.ms else None,
        noise_ms=round(noise, 6),
        spread_known=before.variance is not None and after.variance is not None,
        verdict="same" if abs(difference) <= noise else direction,
    )


@lru_cache(maxsize=1024)
def critical_t(freedom: int, tails: float) -> float:
    """The size that Student's t exceeds with the probability `tails`."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine, on a finite range.
    angles = np.linspace(math.pi / 2, 0, 8193)
    density = np.cos(angles) ** (freedom - 1)
    beyond = np.append(0, (density[1:] + density[:-1]).cumsum())
    return math.sqrt(freedom) * math.tan(np.interp(tails * beyond[-1], beyond, angles))
