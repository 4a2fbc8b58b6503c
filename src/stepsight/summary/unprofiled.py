"""The job with no profiler. Its figures follow from the baseline and the window's GPU time, which a summary stores."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

if TYPE_CHECKING:
    from stepsight.summary import Summary

# A stored summary says these two things only in its notes, so their words can't change.
NO_WHOLE_STEP = "No step ran to its end, so the times per step are too low."
ACTIVITY_OF_KERNELS = "Tensor activity is instead over the kernels that ncu measured, not over the window."


class Unprofiled(Struct):
    """The step with no profiler, and the shares of it that the window's GPU work per step fills."""

    step_ms: Annotated[float, Meta(gt=0)] | None = None
    gpu_busy_pct: float | None = None
    copy_overhead_pct: float | None = None
    tensor_active_pct: float | None = None


def unprofiled_of(summary: Summary) -> Unprofiled:
    """A profiler slows the host and leaves the GPU's work be, so the same work fits into the baseline's step."""
    mean_ms, baseline_ms = summary.steps.mean_ms, summary.steps.baseline_ms
    if mean_ms is None or baseline_ms is None or not 0 < baseline_ms < math.inf or NO_WHOLE_STEP in summary.notes:
        return Unprofiled()

    def share_of_baseline(window_pct: float | None) -> float | None:
        return None if window_pct is None else round(min(window_pct * mean_ms / baseline_ms, 100.0), 4)

    sampled_pct = None if ACTIVITY_OF_KERNELS in summary.notes else summary.tensor.active_pct
    return Unprofiled(
        step_ms=baseline_ms,
        gpu_busy_pct=share_of_baseline(summary.gpu.busy_pct),
        copy_overhead_pct=share_of_baseline(summary.copies.overhead_pct),
        tensor_active_pct=share_of_baseline(sampled_pct),
    )
