"""A server's figures: latency, throughput, and what a call costs."""

from __future__ import annotations

from urllib.parse import unquote

import numpy as np
import pandas as pd
from msgspec.structs import asdict

from stepsight import markers
from stepsight.analysis.calls import Calls
from stepsight.analysis.intervals import length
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
    if figures.unprofiled_p50_ms is not None and (handler := markers.fact(calls.facts, "baseline_handler", unquote)):
        figures.baseline_is_alike = handler in counted["handler"].mode().tolist()
    notes.append(_overhead_note(figures))
    if has_gpu:
        _add_gpu_figures(figures, scope, notes)
    return figures


def _overhead_note(figures: Serving) -> str:
    """Which figures include profiler overhead, and why."""
    if figures.unprofiled_p50_ms is None:
        return "Too few calls ended before the window to time them, so all figures include profiler overhead."
    if figures.baseline_is_alike is False:
        return "Most calls before the window went to another handler, so profiler overhead could not be measured."
    return "Only latency is also measured without the profiler. The other figures include profiler overhead."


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
            f"{pct(duration(shared), duration(kernels)) or 0:.0f}% of kernel time is shared: no single call launched "
            "it. The figures per call divide each such launch evenly among the calls that were open."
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
