"""From two summaries to what changed between them."""

from __future__ import annotations

from typing import Any, Literal

from stepsight.analysis.compare.cautions import cautions_of
from stepsight.analysis.compare.headline import headline
from stepsight.analysis.compare.run import Run
from stepsight.analysis.compare.tables import kernel_changes, phase_changes
from stepsight.analysis.findings import RULES
from stepsight.summary.comparison import Comparison, Figure, FindingChange, Unit
from stepsight.summary.figures import Breakdown, Finding

_SERVING = (
    "serving.latency.p95_ms",
    "serving.first_chunk.p50_ms",
    "serving.calls_per_s",
    "serving.concurrency",
)
_SHARES = ("gpu.busy_pct", "tensor.kernel_time_pct", "tensor.active_pct", "copies.overhead_pct")
_TOTALS = (
    "gpu.kernel_ms",
    "gpu.kernel_count",
    "gpu.graph_ms",
    "copies.exposed_ms",
    "copies.h2d.bytes",
    "copies.h2d.pageable_bytes",
    "copies.d2h.bytes",
)
_NEED_NCU = {rule.id for rule in RULES if rule.needs_ncu}


def compare_runs(before: Run, after: Run) -> Comparison:
    runs, alike = (before, after), before.unit == after.unit
    unit: Unit = before.unit if alike else "launch"
    cautions = list(cautions_of(before, after))
    notes: list[str] = []
    basis, change = headline(before, after, cautions, notes)
    figures = _figures(before, after, _SERVING + _SHARES if alike else _SHARES, per_unit=False)
    if alike and (unit != "launch" or change is not None):
        figures += _figures(before, after, _TOTALS, per_unit=True)
    # A server's window is as long as its traffic makes it, so its parts say nothing of a call.
    have_parts = alike and unit != "call" and all(run.summary.breakdown for run in runs)
    parts = tuple(f"breakdown.{name}" for name in Breakdown.__struct_fields__ if have_parts)
    timelines = alike and not (before.is_ncu or after.is_ncu)
    step_ms = min(change.before_ms, change.after_ms) if change else 0
    phases, outside = phase_changes(before, after, step_ms) if timelines else ([], None)
    on_gpus = before.has_gpu and after.has_gpu
    kernels = kernel_changes(before, after, per_launch=unit == "launch") if on_gpus else []
    judged = [each for row in phases for each in (row.host, row.gpu, row.copy) if each] + [row.time for row in kernels]
    doubtful = any(each.verdict != "same" and not each.spread_known for each in judged)
    if doubtful and (change is None or change.spread_known):  # Otherwise the headline's note says it.
        notes.append("Some changed rows have no known spread. They are judged against drift alone, so may be noise.")
    return Comparison(
        before=before.side(),
        after=after.side(),
        unit=unit,
        basis=basis,
        headline=change,
        cautions=cautions,
        findings=_findings(before, after, notes),
        figures=figures,
        breakdown=_figures(before, after, parts, per_unit=True),
        phases=phases,
        outside_phases=outside,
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


def _findings(before: Run, after: Run, notes: list[str]) -> list[FindingChange] | None:
    """A finding is fixed or new only if it was looked for on both sides."""
    if before.summary.findings is None or after.summary.findings is None:
        lacking = [name for name, run in (("before", before), ("after", after)) if run.summary.findings is None]
        notes.append(f"Findings are not compared, since none were looked for {' or '.join(lacking)}.")
        return None
    if (before.unit, before.is_ncu, before.has_gpu) != (after.unit, after.is_ncu, after.has_gpu):
        notes.append("Findings are not compared, since captures of different kinds show different faults.")
        return None
    old, new = before.summary.findings, after.summary.findings
    ids = list(dict.fromkeys(finding.id for finding in new + old))
    if bool(before.summary.ncu) != bool(after.summary.ncu) and (unchecked := [id for id in ids if id in _NEED_NCU]):
        notes.append(f"Only one side has Nsight Compute's counters, so these are left out: {', '.join(unchecked)}.")
        ids = [id for id in ids if id not in unchecked]
    rows = []
    for id in ids:
        then, now = ([finding for finding in found if finding.id == id] for found in (old, new))
        status: Literal["fixed", "new", "remaining"] = "remaining"
        if not (then and now):
            status = "fixed" if then else "new"
        latest = (now or then)[0]
        old_ms, new_ms = _gain(before, then), _gain(after, now)
        rows.append(FindingChange(id, status, title=latest.title, fix=latest.fix, before_ms=old_ms, after_ms=new_ms))
    return sorted(rows, key=lambda row: -max(row.before_ms or 0, row.after_ms or 0))


def _gain(run: Run, findings: list[Finding]) -> float | None:
    return round(sum(finding.lost_ms for finding in findings) * run.scale, 6) if findings else None
