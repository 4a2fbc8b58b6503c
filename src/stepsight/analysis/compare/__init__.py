"""From two summaries to what changed between them."""

from __future__ import annotations

from typing import Any

from stepsight.analysis.compare.cautions import cautions_of
from stepsight.analysis.compare.findings import finding_changes
from stepsight.analysis.compare.headline import headline
from stepsight.analysis.compare.layers import layer_changes
from stepsight.analysis.compare.operators import category_changes, operator_changes, shared_clock
from stepsight.analysis.compare.run import Run
from stepsight.analysis.compare.tables import kernel_changes, phase_changes
from stepsight.summary.comparison import Comparison, Figure, Unit
from stepsight.summary.figures import Breakdown
from stepsight.summary.headline import breakdown_with_overhead

_RATES = ("throughput.samples_per_s", "throughput.tokens_per_s", "compute.mfu_pct")
_SERVING = (
    "serving.latency.p95_ms",
    "serving.first_chunk.p50_ms",
    "serving.calls_per_s",
    "serving.concurrency",
)
_SHARES = ("gpu.busy_pct", "tensor.kernel_time_pct", "tensor.active_pct", "copies.overhead_pct")
_UNPROFILED = ("unprofiled.gpu_busy_pct", "unprofiled.tensor_active_pct", "unprofiled.copy_overhead_pct")
_TOTALS = (
    "compute.flops",
    "gpu.kernel_ms",
    "gpu.kernel_count",
    "gpu.graph_ms",
    "copies.exposed_ms",
    "copies.h2d.bytes",
    "copies.h2d.pageable_bytes",
    "copies.d2h.bytes",
)


def compare_runs(before: Run, after: Run) -> Comparison:
    alike = before.unit == after.unit
    unit: Unit = before.unit if alike else "launch"
    cautions = list(cautions_of(before, after))
    notes: list[str] = []
    basis, change = headline(before, after, cautions, notes)
    unprofiled = basis in ("unprofiled_step", "unprofiled_latency")
    figures = _figures(before, after, (*_RATES, "memory.peak_bytes"), per_unit=False)
    if bool(before.unprofiled_ms) != bool(after.unprofiled_ms) and any(
        row.name in _RATES and row.before and row.after for row in figures
    ):
        notes.append("Throughput and MFU include profiler overhead on the side with no baseline.")
    if unprofiled:
        figures += _figures(before, after, _UNPROFILED, per_unit=False)
    figures += _figures(before, after, _SERVING + _SHARES if alike else _SHARES, per_unit=False)
    if alike and (unit != "launch" or change is not None):
        figures += _figures(before, after, _TOTALS, per_unit=True)
    timelines = alike and not (before.is_ncu or after.is_ncu)
    step_ms = min(change.before_ms, change.after_ms) if change else 0
    phases, outside = phase_changes(before, after, step_ms) if timelines else ([], None)
    on_gpus = before.has_gpu and after.has_gpu
    kernels = kernel_changes(before, after, per_launch=unit == "launch") if on_gpus else []
    categories = category_changes(before, after, notes) if unit != "launch" else []
    clock = shared_clock(before, after, notes) if unit != "launch" else None
    operators = operator_changes(before, after, notes) if clock else []
    modules = layer_changes(before, after, notes) if clock else []
    judged = [each for row in phases for each in (row.host, row.gpu, row.copy) if each]
    judged += [row.time for rows in (categories, operators, modules, kernels) for row in rows]
    doubtful = any(each.verdict != "same" and not each.spread_known for each in judged)
    if doubtful and (change is None or change.spread_known):  # Otherwise the headline's note says it.
        notes.append("Some changed rows have no known spread. They are judged against drift alone, so may be noise.")
    return Comparison(
        before=before.side(unprofiled),
        after=after.side(unprofiled),
        unit=unit,
        basis=basis,
        headline=change,
        cautions=cautions,
        findings=finding_changes(before, after, notes),
        figures=figures,
        breakdown=_breakdown(before, after, unprofiled),
        phases=phases,
        outside_phases=outside,
        categories=categories,
        clock=clock,
        operators=operators,
        modules=modules,
        kernels=kernels,
        notes=notes,
    )


def _figures(before: Run, after: Run, paths: tuple[str, ...], per_unit: bool) -> list[Figure]:
    def value(run: Run, path: str) -> float | None:
        found: Any = run.summary
        for name in path.split("."):
            found = getattr(found, name, None)
        return None if found is None else round(float(found * (run.scale if per_unit else 1)), 6)

    rows = [Figure(path, value(before, path), value(after, path)) for path in paths]
    return [row for row in rows if row.before is not None or row.after is not None]


def _breakdown(before: Run, after: Run, unprofiled: bool) -> list[Figure]:
    """The parts of the step that the headline compares."""
    # A server's window is as long as its traffic makes it, so its parts say nothing of a call.
    if before.unit != after.unit or before.unit == "call" or not (before.summary.breakdown and after.summary.breakdown):
        return []
    if not unprofiled:
        return _figures(
            before, after, tuple(f"breakdown.{name}" for name in Breakdown.__struct_fields__), per_unit=True
        )
    old, new = breakdown_with_overhead(before.summary), breakdown_with_overhead(after.summary)
    return [
        Figure(f"breakdown.{kind}_ms", round(old[kind] * before.scale, 6), round(new[kind] * after.scale, 6))
        for kind in old
    ]
