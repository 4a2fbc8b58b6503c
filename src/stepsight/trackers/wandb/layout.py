"""Which figures get a panel in W&B. The others are logged all the same, so that they can be sorted by and plotted."""

from __future__ import annotations

_HEADLINES = {
    "step_ms",
    "attainable_step_ms",
    "samples_per_s",
    "tokens_per_s",
    "mfu_pct",
    "gpu_busy_pct",
    "tensor_kernel_time_pct",
    "tensor_active_pct",
    "copy_overhead_pct",
    "memory_peak_gb",
    "latency_p50_ms",
    "latency_p99_ms",
    "first_chunk_p50_ms",
    "calls_per_s",
    "concurrency",
    "gpu_ms_per_call",
    "ranks/max_work_ms",
    "ranks/min_work_ms",
    "ranks/max_exposed_communication_ms",
}
_LIVE_BOOKKEEPING = {"live/first_step", "live/last_step", "live/seconds", "live/timed_steps"}


def has_panel(name: str) -> bool:
    """`name` is a figure's key without the prefix."""
    return name in _HEADLINES or (name.startswith("live/") and name not in _LIVE_BOOKKEEPING)
