"""The figures that every tracker gets."""

from __future__ import annotations

from typing import Any

from stepsight.summary import Summary


def scalars(summary: Summary, prefix: str) -> dict[str, float]:
    """Per step. A figure that was not measured is left out."""
    steps, tensor, copies = summary.steps, summary.tensor, summary.copies
    figures: dict[str, Any] = {
        "step_ms": steps.mean_ms,
        "baseline_step_ms": steps.baseline_ms,
        "profiler_slowdown_pct": steps.slowdown_pct,
        "first_step": steps.first,
        "gpu_busy_pct": summary.gpu.busy_pct,
        "tensor_kernel_time_pct": tensor.kernel_time_pct,
        "tensor_unknown_time_pct": tensor.unknown_time_pct,
        "tensor_active_pct": tensor.active_pct,
        "copy_overhead_pct": copies.overhead_pct,
        "copy_exposed_ms": summary.per_step(copies.exposed_ms) if steps.count else None,
        "ncu_coverage_pct": summary.ncu and summary.ncu.coverage_pct,
        "h2d_gb_per_s": copies.h2d.gb_per_s,
    }
    return {f"{prefix}/{key}": value for key, value in figures.items() if value is not None}


def axis_step(summary: Summary) -> int | None:
    """Where the window began, on the tracker's axis."""
    return summary.steps.first if summary.steps.global_step is None else summary.steps.global_step
