"""Sets of time, as (n, 2) arrays of sorted, disjoint, half-open intervals."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Intervals = NDArray[np.int64]


def union(starts: ArrayLike, ends: ArrayLike) -> Intervals:
    pairs = np.column_stack([starts, ends]).astype(np.int64)
    pairs = pairs[pairs[:, 1] > pairs[:, 0]]
    if not len(pairs):
        return pairs
    pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
    reach = np.maximum.accumulate(pairs[:, 1])
    gap = pairs[1:, 0] > reach[:-1]
    return np.column_stack([pairs[np.append(True, gap), 0], reach[np.append(gap, True)]])


def covering(*frames: pd.DataFrame) -> Intervals:
    """The time that the rows of some tables cover."""
    return union(np.concatenate([f["start"] for f in frames]), np.concatenate([f["end"] for f in frames]))


def length(intervals: Intervals) -> int:
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def contains(intervals: Intervals, times: ArrayLike) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(intervals.ravel(), np.asarray(times), side="right") % 2 == 1)


def intersect(a: Intervals, b: Intervals) -> Intervals:
    edges = np.union1d(a, b)
    shared = contains(a, edges[:-1]) & contains(b, edges[:-1])
    return union(edges[:-1][shared], edges[1:][shared])


def subtract(a: Intervals, b: Intervals) -> Intervals:
    edges = np.union1d(a, b)
    kept = contains(a, edges[:-1]) & ~contains(b, edges[:-1])
    return union(edges[:-1][kept], edges[1:][kept])


def overlap(a: Intervals, b: Intervals) -> int:
    return length(intersect(a, b))
