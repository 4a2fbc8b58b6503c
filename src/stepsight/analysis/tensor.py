"""Tensor-core use: activity from sampled counters, and time from what is known of each kernel."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepsight.analysis.intervals import contains, intersect, length, union
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import duration, ms, pct
from stepsight.readers.tables import Capture
from stepsight.summary.figures import Kernel, Tensor

MIN_COVERAGE = 0.8  # Of the window, by samples.
_CLOCK_SKEW = 0.2  # Of a sample's period: how far the sampler's clock and the trace's may disagree.


def tensor_figures(
    capture: Capture, scope: Scope, devices: list[int], kernels: list[Kernel], notes: list[str]
) -> Tensor:
    opaque = ms(duration(scope.counted.graphs))
    active = _window_activity(capture, scope, devices, notes)
    if active is not None and capture.samples_include_fp16:
        notes.append(
            "This GPU samples its tensor cores and plain fp16 arithmetic as one counter, so tensor activity is an "
            "upper bound, and is not shown for single kernels. `stepsight run --deep` tells the two apart."
        )
    if opaque:
        notes.append(
            "Each CUDA graph was traced as one block, so its time counts as GPU busy, in unknown kernels. "
            "Record with --cuda-graph-trace=node, as `stepsight run` does, to see their kernels."
        )
    figures = time_shares(kernels, opaque)
    if figures.kernel_time_pct is None:
        notes.append("No kernel was launched in these steps, so there is no tensor-core time.")
    figures.active_pct, figures.evidence = active, "names" if active is None else "sampled"
    return figures


def time_shares(kernels: list[Kernel], opaque_ms: float) -> Tensor:
    time = {use: sum(row.ms or 0 for row in kernels if row.tensor_core is use) for use in (True, False, None)}
    total = sum(time.values()) + opaque_ms
    return Tensor(kernel_time_pct=pct(time[True], total), unknown_time_pct=pct(time[None] + opaque_ms, total))


def activity_by_kernel(capture: Capture, counted: pd.DataFrame) -> dict[str, float]:
    """Mean tensor activity over the samples that a kernel had to itself. Short kernels have none."""
    if capture.samples.empty or capture.samples_include_fp16:
        return {}
    found = []
    for device, own in counted.groupby("device"):
        samples = _samples(capture, device)
        if samples.empty:
            continue
        slack = ((samples["end"] - samples["start"]) * _CLOCK_SKEW).astype("int64")
        start, end = (samples["start"] - slack).to_numpy(), (samples["end"] + slack).to_numpy()
        running = pd.concat(
            [rows.loc[rows["device"] == device, ["start", "end"]] for rows in (capture.kernels, capture.graphs)]
        )
        starts, ends = (np.sort(running[edge], kind="stable") for edge in ("start", "end"))
        touching = np.searchsorted(starts, end) - np.searchsorted(ends, start, "right")
        own = own.sort_values("start")
        latest = np.searchsorted(own["start"], start, "right") - 1
        alone = (touching == 1) & (latest >= 0) & (own["end"].to_numpy()[latest] >= end)
        found.append(samples[alone].assign(name=own["name"].to_numpy()[latest[alone]]))
    if not found:
        return {}
    means = pd.concat(found).groupby("name")["tensor_pct"].mean()
    return {str(name): round(float(mean), 4) for name, mean in means.items()}


def _samples(capture: Capture, device: object) -> pd.DataFrame:
    """A device's samples. Each covers one period from its timestamp on."""
    samples = capture.samples[capture.samples["device"] == device].sort_values("start")
    if len(samples) < 2:
        return samples.iloc[:0].assign(end=0)
    return samples.assign(end=samples["start"] + int(np.median(np.diff(samples["start"]))))


def _window_activity(capture: Capture, scope: Scope, devices: list[int], notes: list[str]) -> float | None:
    if capture.samples.empty:
        notes.append("Tensor activity needs sampled GPU counters, which `stepsight run` records where it is permitted.")
        return None
    means = []
    for device in devices:
        samples = _samples(capture, device)
        covered = length(intersect(union(samples["start"], samples["end"]), scope.window))
        inside = samples[contains(scope.window, (samples["start"] + samples["end"]) // 2)]
        if inside.empty or covered < MIN_COVERAGE * length(scope.window):
            notes.append(f"Sampled counters cover too little of the window on GPU {device} to give tensor activity.")
            return None
        means.append(inside["tensor_pct"].mean())
    return round(float(np.mean(means)), 4) if means else None
