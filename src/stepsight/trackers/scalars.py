"""The figures that every tracker gets."""

from __future__ import annotations

import re
from typing import Any

from msgspec.structs import asdict

from stepsight.report.view import verdict
from stepsight.summary import Summary
from stepsight.summary.figures import Finding, Phase, PhaseTotals
from stepsight.summary.formats import OUTSIDE_PHASES
from stepsight.summary.headline import breakdown_with_overhead, headline_figures, is_unprofiled, profiled_figures
from stepsight.summary.ranks import Ranks

_MOST_PHASES = 20
_MAX_NAME = 100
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
        **headline_figures(summary)._asdict(),
        "attainable_step_ms": summary.attainable_step_ms,
        "mfu_pct": summary.compute.mfu_pct,
        "samples_per_s": summary.throughput.samples_per_s,
        "tokens_per_s": summary.throughput.tokens_per_s,
        "memory_peak_gb": None if summary.memory.peak_bytes is None else summary.memory.peak_bytes / 1e9,
        **{f"profiled/{name}": value for name, value in profiled_figures(summary)._asdict().items()},
        "is_unprofiled": int(is_unprofiled(summary)),
        "baseline_step_ms": steps.baseline_ms,
        "profiler_slowdown_pct": steps.slowdown_pct,
        "first_step": steps.first,
        "tensor_kernel_time_pct": tensor.kernel_time_pct,
        "tensor_unknown_time_pct": tensor.unknown_time_pct,
        "copy_exposed_ms": summary.per_step(copies.exposed_ms) if summary.unit else None,
        "ncu_coverage_pct": summary.ncu.coverage_pct if summary.ncu else None,
        "h2d_gb_per_s": copies.h2d.gb_per_s,
    }
    if serving := summary.serving:
        for name, times in (("latency", serving.latency), ("first_chunk", serving.first_chunk)):
            figures |= {f"{name}_{key}": value for key, value in asdict(times).items()}
        figures |= {name: getattr(serving, name) for name in _SERVING}
        figures |= {f"{name}_calls": getattr(serving, name) for name in ("failed", "cancelled", "unfinished")}
        figures |= _phases(serving.phases, serving.phase_totals, 1)
    if summary.ranks:
        figures |= _ranks(summary.ranks)
    return measured(figures | finding_figures(summary), prefix)


def finding_figures(summary: Summary) -> dict[str, float | None]:
    """With no findings there is 0 to win, unless the GPU's timeline, which most of them need, was not recorded."""
    if summary.findings is None:
        return dict.fromkeys(("finding_count", "top_gain_ms", "top_gain_pct"))
    top = _top(summary)
    no_gain = None if summary.gpu.busy_pct is None else 0.0
    return {
        "finding_count": len(summary.findings),
        "top_gain_ms": summary.per_step(top.lost_ms or None) if top else no_gain,
        "top_gain_pct": (top.lost_pct or None) if top else no_gain,
    }


def words(summary: Summary, prefix: str) -> dict[str, str | None]:
    """The text values. One that this window lacks is None, so that a tracker can remove an earlier window's."""
    texts = {"verdict": verdict(summary), "top_finding": None, "top_fix": None}
    if top := _top(summary):
        texts.update(top_finding=top.id, top_fix=top.fix)
    elif summary.findings is not None:
        texts["top_finding"] = "none"
    return {f"{prefix}/{key}": text for key, text in texts.items()}


def chart_scalars(summary: Summary, prefix: str) -> dict[str, float]:
    """For trackers that draw their charts from scalars."""
    figures = {f"time/{kind}_ms": summary.per_step(time) for kind, time in breakdown_with_overhead(summary).items()}
    figures |= {f"categories/{as_key(name)}_ms": summary.per_step(each.ms) for name, each in summary.categories.items()}
    if not summary.serving:
        figures |= _phases(summary.phases, summary.phase_totals, summary.steps.count or 1)
    for finding in summary.findings or ():
        figures.setdefault(f"gains/{as_key(finding.id)}_ms", summary.per_step(finding.lost_ms or None))
    return measured(figures, prefix)


def axis_step(summary: Summary) -> int | None:
    """Where the window began, on the tracker's axis."""
    return summary.steps.first if summary.steps.global_step is None else summary.steps.global_step


def _top(summary: Summary) -> Finding | None:
    """The one that the verdict names."""
    return summary.findings[0] if summary.findings else None


def _phases(phases: dict[str, Phase], totals: PhaseTotals | None, count: int) -> dict[str, float | None]:
    listed = list(phases.items())[:_MOST_PHASES]
    if totals:
        listed.append((OUTSIDE_PHASES, totals.outside))
    figures: dict[str, float | None] = {}
    for name, phase in listed:
        key = f"phases/{as_key(name)}"
        while f"{key}_host_ms" in figures:
            key += "_"
        figures[f"{key}_host_ms"] = phase.host_ms / count
        figures[f"{key}_gpu_ms"] = None if phase.gpu_ms is None else phase.gpu_ms / count
    return figures


def _ranks(ranks: Ranks) -> dict[str, float | None]:
    def over_ranks(pick: Any, field: str) -> Any:
        return pick((value for row in ranks.rows if (value := getattr(row, field)) is not None), default=None)

    figures = {
        "reported": len(ranks.rows),
        "missing": len(ranks.missing),
        "straggler": -1 if ranks.straggler is None else ranks.straggler,
        "max_step_ms": over_ranks(max, "step_ms"),
        "max_work_ms": over_ranks(max, "work_ms"),
        "min_work_ms": over_ranks(min, "work_ms"),
        "max_exposed_communication_ms": over_ranks(max, "exposed_communication_ms"),
    }
    return {f"ranks/{key}": value for key, value in figures.items()}


def as_key(name: str) -> str:
    """MLflow refuses most punctuation, and long keys."""
    return re.sub(r"[^\w-]", "_", name)[:_MAX_NAME]


def measured(figures: dict[str, Any], prefix: str) -> dict[str, float]:
    return {f"{prefix}/{key}": value for key, value in figures.items() if value is not None}
