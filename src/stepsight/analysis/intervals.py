"""Sets of time, as (n, 2) arrays of sorted, half-open intervals that are not empty and never touch."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Intervals = NDArray[np.int64]
_ALL_TIME = np.iinfo(np.int64)


def union(starts: ArrayLike, ends: ArrayLike) -> Intervals:
    since, until = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
    lasting = until > since
    # Starts and ends can be sorted apart: there is a gap wherever as many have ended as have begun.
    since, until = np.sort(since[lasting], kind="stable"), np.sort(until[lasting], kind="stable")
    gap = np.ones(len(since) + 1, dtype=bool)
    gap[1:-1] = since[1:] > until[:-1]
    return np.column_stack([since[gap[:-1]], until[gap[1:]]])


def covering(*frames: pd.DataFrame) -> Intervals:
    """The time that the rows of some tables cover."""
    return union(np.concatenate([f["start"] for f in frames]), np.concatenate([f["end"] for f in frames]))


def length(intervals: Intervals) -> int:
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def contains(intervals: Intervals, times: ArrayLike) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(intervals.ravel(), np.asarray(times), side="right") % 2 == 1)


def intersect(a: Intervals, b: Intervals) -> Intervals:
    few, many = sorted((a, b), key=len)
    first = np.searchsorted(many[:, 1], few[:, 0], side="right")
    counts = np.searchsorted(many[:, 0], few[:, 1]) - first
    ends = counts.cumsum()
    pieces: Intervals = many.take(np.arange(counts.sum()) + np.repeat(first - ends + counts, counts), axis=0)
    # Each of the few meets a run of the many, which can stick out only at its two ends.
    meets = counts > 0
    heads, tails = (ends - counts)[meets], ends[meets] - 1
    pieces[heads, 0] = np.maximum(pieces[heads, 0], few[meets, 0])
    pieces[tails, 1] = np.minimum(pieces[tails, 1], few[meets, 1])
    return pieces


def subtract(a: Intervals, b: Intervals) -> Intervals:
    return intersect(a, np.concatenate([[_ALL_TIME.min], b.ravel(), [_ALL_TIME.max]]).reshape(-1, 2))


def overlap(a: Intervals, b: Intervals) -> int:
    return length(intersect(a, b))


def elapsed(intervals: Intervals, times: NDArray[np.int64]) -> NDArray[np.int64]:
    """How much of the intervals lies before each time."""
    if not len(intervals):
        return np.zeros_like(times)
    lengths = intervals[:, 1] - intervals[:, 0]
    last = np.maximum(np.searchsorted(intervals[:, 0], times, side="right") - 1, 0)
    return np.asarray((lengths.cumsum() - lengths)[last] + np.clip(times - intervals[last, 0], 0, lengths[last]))
