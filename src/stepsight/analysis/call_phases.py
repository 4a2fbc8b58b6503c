"""Phases in a server, where a range belongs to one call, or to none as on a batching thread."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from stepsight.analysis.calls import Calls, open_at
from stepsight.analysis.intervals import Intervals, contains, covering, elapsed, union
from stepsight.analysis.phases import phase_names
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import duration, ms
from stepsight.readers.tables import UNKNOWN
from stepsight.summary.figures import Phase, PhaseTotals


class _IntervalsByKey:
    """Intervals for each call or thread. They are laid end to end, so that one search serves them all."""

    def __init__(self, ranges: pd.DataFrame, key: str, start: int, end: int) -> None:
        self._keys, self._start, self._width = pd.Index(ranges[key].unique()), start, end - start + 1
        self._set = union(self._place(ranges[key], ranges["start"]), self._place(ranges[key], ranges["end"]))

    def _place(self, keys: ArrayLike, times: ArrayLike) -> NDArray[np.int64]:
        lanes = self._keys.get_indexer(pd.Index(np.asarray(keys)))
        return np.asarray(lanes * self._width + np.clip(np.asarray(times) - self._start, 0, self._width - 1), "int64")

    def contain(self, keys: ArrayLike, times: ArrayLike) -> NDArray[np.bool_]:
        return contains(self._set, self._place(keys, times))

    def spans(self) -> pd.DataFrame:
        return pd.DataFrame(self._set % self._width + self._start, columns=["start", "end"])


class _Measured(NamedTuple):
    """When some ranges were open, and the GPU work that they launched."""

    call_spans: pd.DataFrame
    shared_spans: pd.DataFrame  # Of ranges that belong to no one call.
    share: NDArray[np.float64]  # For each launch, the part that falls to the window's calls inside these ranges.


def call_phase_figures(
    scope: Scope, calls: Calls, has_gpu: bool, notes: list[str]
) -> tuple[dict[str, Phase], dict[str, Phase], PhaseTotals | None]:
    """The phases over the window, the same per call, and what they leave out of a call."""
    start, end = map(int, scope.window[0])
    ranges = scope.counted.ranges[scope.counted.ranges["process"] == calls.process]
    ranges = ranges.assign(call=calls.owners(ranges))
    ranges = ranges[(ranges["end"] > start) & (ranges["start"] < end)]
    ranges = ranges[ranges["call"].isin(calls.counted.index) | (ranges["call"] == UNKNOWN)]
    shared_ranges = ranges[ranges["call"] == UNKNOWN]

    columns = ["thread", "launched", "start", "end", "call", "share"]
    counted = scope.counted
    work = pd.concat(
        [
            rows[columns].assign(copy=rows is counted.copies)
            for rows in (counted.kernels, counted.graphs, counted.copies)
        ]
    )
    launched, shared = work["launched"], (work["call"] == UNKNOWN).to_numpy()
    time, is_copy = (work["end"] - work["start"]).to_numpy(), work["copy"].to_numpy()
    # A shared launch is in the ranges of its own thread. Failing those, it is in whichever are open.
    elsewhere = shared & ~work["thread"].isin(shared_ranges["thread"]).to_numpy()
    unplaced = elsewhere & ~contains(covering(shared_ranges), launched)
    open_calls = np.maximum(open_at(calls.every, launched), 1)
    count = len(calls.counted)

    def measure(own: pd.DataFrame) -> _Measured:
        by_call = _IntervalsByKey(own[own["call"] != UNKNOWN], "call", start, end)
        by_thread = _IntervalsByKey(own[own["call"] == UNKNOWN], "thread", start, end)
        call_spans, shared_spans = by_call.spans(), by_thread.spans()
        inside = by_call.contain(work["call"], launched) | (shared & by_thread.contain(work["thread"], launched))
        inside |= elsewhere & contains(covering(shared_spans), launched)
        share = np.where(unplaced, open_at(call_spans, launched) / open_calls, np.where(inside, work["share"], 0))
        return _Measured(call_spans, shared_spans, share)

    totals, per_call, groups = {}, {}, ranges.groupby("name")
    for name in phase_names(ranges, notes):
        call_spans, shared_spans, share = measure(groups.get_group(name))
        host = duration(call_spans)
        shared_host, calls_host = _shared_host_time(shared_spans, calls)
        if host + shared_host:
            totals[name] = _phase(host + shared_host, np.where(share > 0, time, 0), is_copy, has_gpu, count=1)
            per_call[name] = _phase(host + calls_host, time * share, is_copy, has_gpu, count)
    if not totals:
        return totals, per_call, None

    call_spans, shared_spans, share = measure(ranges[ranges["name"].isin(totals)])
    in_shared, whole_share = covering(shared_spans), work["share"].to_numpy()
    outside = max(_time_outside(calls.counted, in_shared) - _time_outside(call_spans, in_shared), 0)
    charged = duration(call_spans) + _shared_host_time(shared_spans, calls)[1]
    left_out = PhaseTotals(
        outside=_phase(outside, time * np.maximum(whole_share - share, 0), is_copy, has_gpu, count),
        waiting_ms=ms(max(duration(calls.counted) - outside - charged, 0) / count),
        total=_phase(duration(calls.counted), time * whole_share, is_copy, has_gpu, count),
    )
    return totals, per_call, left_out


def _time_outside(spans: pd.DataFrame, intervals: Intervals) -> int:
    """The spans' summed time outside some intervals. The spans can overlap each other."""
    inside = elapsed(intervals, spans["end"].to_numpy()) - elapsed(intervals, spans["start"].to_numpy())
    return duration(spans) - int(inside.sum())


def _shared_host_time(spans: pd.DataFrame, calls: Calls) -> tuple[float, float]:
    """How long some spans were open beside the window's calls, and those calls' share of that."""
    edges = np.unique(np.concatenate([spans.to_numpy().ravel(), calls.every[["start", "end"]].to_numpy().ravel()]))
    time, share = np.diff(edges) * open_at(spans, edges[:-1]), calls.own_share(edges[:-1])
    return float(time[share > 0].sum()), float((time * share).sum())


def _phase(host: float, time: NDArray[np.float64], is_copy: NDArray[np.bool_], has_gpu: bool, count: int) -> Phase:
    gpu_ms, copy_ms = (ms(time[rows].sum() / count) if has_gpu else None for rows in (~is_copy, is_copy))
    return Phase(host_ms=ms(host / count), gpu_ms=gpu_ms, copy_ms=copy_ms)
