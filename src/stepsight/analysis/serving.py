"""A server's figures: latency, throughput, what a call costs, and its phases.

A range belongs to one call or, as on a batching thread, to none.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from msgspec.structs import asdict
from numpy.typing import ArrayLike, NDArray

from stepsight import markers
from stepsight.analysis.calls import Calls, open_at
from stepsight.analysis.intervals import contains, covering, length, union
from stepsight.analysis.phases import phase_names
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import duration, ms, pct
from stepsight.readers.tables import UNKNOWN
from stepsight.summary.figures import Handler, Percentiles, Phase, Serving


def serving_figures(scope: Scope, calls: Calls, phases: dict[str, Phase], has_gpu: bool, notes: list[str]) -> Serving:
    """`phases` are per call."""
    counted, every, span = calls.counted, calls.every, length(scope.window)
    start, end = scope.window[0]
    whole = _handler(counted)
    inside = every["end"].clip(start, end) - every["start"].clip(start, end)
    # Each call counts by the part of it that is inside. One with an unseen edge is taken to be of the mean length.
    lengths = np.where(every["whole"], every["end"] - every["start"], inside.clip(duration(counted) / len(counted)))
    figures = Serving(
        **asdict(whole),
        pid=markers.fact(calls.facts, "pid", int),
        unfinished=calls.unfinished,
        unprofiled_p50_ms=markers.fact(calls.facts, "baseline_ms", float),
        calls_per_s=round(float((inside / np.maximum(lengths, 1)).sum() / span * 1e9), 4),
        concurrency=round(float(inside.sum() / span), 4),
        phases=phases,
        handlers={str(name): _handler(own) for name, own in counted.groupby("handler")},
    )
    if whole.failed or whole.cancelled:
        notes.append(f"Latency leaves out calls that failed ({whole.failed}) or were cancelled ({whole.cancelled}).")
    if whole.first_chunk.p50_ms is None:
        notes.append("No call streamed a chunk, so there is no time to first chunk.")
    if figures.unprofiled_p50_ms is None:
        notes.append("Too few calls ended before the window to time, so the profiler's own slowdown is unknown.")
    notes.append("Calls can overlap, so they have no unprofiled step time: compare their latency instead.")
    if has_gpu:
        _add_gpu_figures(figures, scope, notes)
    return figures


def _add_gpu_figures(figures: Serving, scope: Scope, notes: list[str]) -> None:
    columns = ["start", "end", "call", "share"]
    kernels = pd.concat([scope.counted.kernels[columns], scope.counted.graphs[columns]])
    shared = kernels[kernels["call"] == UNKNOWN]
    figures.gpu_ms_per_call = ms(_calls_part(kernels) / figures.calls)
    figures.shared_gpu_ms = ms(duration(shared))
    copies = scope.counted.copies
    for direction in ("h2d", "d2h"):
        own = copies[copies["direction"] == direction]
        if not (own["bytes"] == UNKNOWN).any():
            per_call = float((own["bytes"] * own["share"]).sum() / figures.calls)
            setattr(figures, f"{direction}_bytes_per_call", round(per_call, 1))
    work = pd.concat([rows[columns] for rows in scope.counted.work])
    figures.own_share_pct = pct(_calls_part(work), duration(work))
    if len(shared):
        notes.append(
            f"{pct(duration(shared), duration(kernels)) or 0:.0f}% of kernel time is shared: no one call launched it. "
            "The figures per call divide each such launch evenly among the calls that were open."
        )


def _calls_part(work: pd.DataFrame) -> float:
    return float(((work["end"] - work["start"]) * work["share"]).sum())


def _handler(calls: pd.DataFrame) -> Handler:
    done, streamed = calls[calls["outcome"] == markers.DONE], calls.dropna(subset="first_chunk")
    return Handler(
        calls=len(calls),
        failed=int((calls["outcome"] == markers.FAILED).sum()),
        cancelled=int((calls["outcome"] == markers.CANCELLED).sum()),
        latency=_percentiles(done["end"] - done["start"]),
        first_chunk=_percentiles(streamed["first_chunk"] - streamed["start"]),
    )


def _percentiles(times: pd.Series[int]) -> Percentiles:
    return Percentiles(*map(ms, np.percentile(times, [50, 95, 99]))) if len(times) else Percentiles()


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


def call_phase_figures(
    scope: Scope, calls: Calls, has_gpu: bool, notes: list[str]
) -> tuple[dict[str, Phase], dict[str, Phase]]:
    """The totals over the window, and the figures per call."""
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

    totals, per_call, groups = {}, {}, ranges.groupby("name")
    for name in phase_names(ranges, notes):
        own = groups.get_group(name)
        by_call = _IntervalsByKey(own[own["call"] != UNKNOWN], "call", start, end)
        by_thread = _IntervalsByKey(own[own["call"] == UNKNOWN], "thread", start, end)
        call_spans, shared_spans = by_call.spans(), by_thread.spans()
        inside = by_call.contain(work["call"], launched) | (shared & by_thread.contain(work["thread"], launched))
        inside |= elsewhere & contains(covering(shared_spans), launched)
        share = np.where(unplaced, open_at(call_spans, launched) / open_calls, np.where(inside, work["share"], 0))
        host = length(call_spans.to_numpy())
        shared_host, calls_host = _shared_host_time(shared_spans, calls)
        if host + shared_host:
            totals[name] = _phase(host + shared_host, np.where(share > 0, time, 0), is_copy, has_gpu, count=1)
            per_call[name] = _phase(host + calls_host, time * share, is_copy, has_gpu, count=len(calls.counted))
    return totals, per_call


def _shared_host_time(spans: pd.DataFrame, calls: Calls) -> tuple[float, float]:
    """How long some spans were open beside the window's calls, and those calls' share of that."""
    edges = np.unique(np.concatenate([spans.to_numpy().ravel(), calls.every[["start", "end"]].to_numpy().ravel()]))
    time, share = np.diff(edges) * open_at(spans, edges[:-1]), calls.own_share(edges[:-1])
    return float(time[share > 0].sum()), float((time * share).sum())


def _phase(host: float, time: NDArray[np.float64], is_copy: NDArray[np.bool_], has_gpu: bool, count: int) -> Phase:
    gpu_ms, copy_ms = (ms(time[rows].sum() / count) if has_gpu else None for rows in (~is_copy, is_copy))
    return Phase(host_ms=ms(host / count), gpu_ms=gpu_ms, copy_ms=copy_ms)
