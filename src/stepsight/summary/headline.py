"""What every report and tracker leads with: the job's unprofiled figures where there are any, else the capture's."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import asdict

from stepsight.summary import Summary
from stepsight.summary.figures import Serving


class MainFigures(NamedTuple):
    """The four figures that a profiler's overhead distorts."""

    step_ms: float | None
    gpu_busy_pct: float | None
    copy_overhead_pct: float | None
    tensor_active_pct: float | None


def is_unprofiled(summary: Summary) -> bool:
    return summary.unprofiled.step_ms is not None


def profiled_figures(summary: Summary) -> MainFigures:
    return MainFigures(
        summary.steps.mean_ms, summary.gpu.busy_pct, summary.copies.overhead_pct, summary.tensor.active_pct
    )


def headline_figures(summary: Summary) -> MainFigures:
    known = {name: value for name, value in asdict(summary.unprofiled).items() if value is not None}
    return profiled_figures(summary)._replace(**known)


def unprofiled_latency_ms(serving: Serving) -> float | None:
    """The median before the window, if those calls are known to be like the window's. Traffic can change."""
    return serving.unprofiled_p50_ms if serving.baseline_is_alike else None


def profiler_overhead_ms(summary: Summary) -> float | None:
    """How much longer the window was than as many unprofiled steps. None with no baseline."""
    if summary.unprofiled.step_ms is None or summary.steps.mean_ms is None:
        return None
    return max(summary.steps.mean_ms - summary.unprofiled.step_ms, 0.0) * (summary.steps.count or 1)


def job_breakdown(summary: Summary) -> dict[str, float]:
    """The breakdown by kind, in ms over the window. With a baseline, it adds up to as many unprofiled steps.

    A profiler adds idle time first, and then waiting for other ranks, so those parts give way in that order.
    """
    if summary.breakdown is None:
        return {}
    times = {name.removesuffix("_ms"): time for name, time in asdict(summary.breakdown).items()}
    if summary.unprofiled.step_ms is None:
        return times
    room = summary.unprofiled.step_ms * (summary.steps.count or 1)
    work = sum(times.values()) - times["idle"] - times["communication"]
    if work > room:
        return {kind: time * room / work for kind, time in times.items()} | {"communication": 0.0, "idle": 0.0}
    communication = min(times["communication"], room - work)
    return times | {"communication": communication, "idle": room - work - communication}


def breakdown_with_overhead(summary: Summary) -> dict[str, float]:
    """`job_breakdown`, and the profiler's overhead as a kind of its own where that is known."""
    times, overhead_ms = job_breakdown(summary), profiler_overhead_ms(summary)
    return times | {"profiler": overhead_ms} if times and overhead_ms is not None else times
