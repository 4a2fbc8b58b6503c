"""The figures that every tracker gets."""

from __future__ import annotations

import re
from typing import Any

from msgspec.structs import asdict

from stepsight.summary import Summary

_MOST_PHASES = 20
_SERVING = (
    "calls",
    "calls_per_s",
    "concurrency",
    "unprofiled_p50_ms",
    "gpu_ms_per_call",
    "h2d_bytes_per_call",
    "d2h_bytes_per_call",
    "shared_gpu_ms",
)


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
        "copy_exposed_ms": summary.per_step(copies.exposed_ms) if summary.unit else None,
        "ncu_coverage_pct": summary.ncu and summary.ncu.coverage_pct,
        "h2d_gb_per_s": copies.h2d.gb_per_s,
    }
    if serving := summary.serving:
        for name, times in (("latency", serving.latency), ("first_chunk", serving.first_chunk)):
            figures |= {f"{name}_{key}": value for key, value in asdict(times).items()}
        figures |= {name: getattr(serving, name) for name in _SERVING}
        figures |= {f"{name}_calls": getattr(serving, name) for name in ("failed", "cancelled", "unfinished")}
        for name, phase in list(serving.phases.items())[:_MOST_PHASES]:
            key = re.sub(r"[^\w-]", "_", name)
            figures |= {f"phases/{key}_host_ms": phase.host_ms, f"phases/{key}_gpu_ms": phase.gpu_ms}
    return {f"{prefix}/{key}": value for key, value in figures.items() if value is not None}


def axis_step(summary: Summary) -> int | None:
    """Where the window began, on the tracker's axis."""
    return summary.steps.first if summary.steps.global_step is None else summary.steps.global_step
