"""Whether a run could have shown a finding that only the other run has."""

from __future__ import annotations

from stepsight.analysis.compare.run import Run
from stepsight.analysis.findings import RULES
from stepsight.analysis.kernel_names import normalized_name
from stepsight.summary import Summary
from stepsight.summary.figures import Finding

_RULES = {rule.id: rule for rule in RULES}
# The fields of a kernel's row without which a rule of ncu's finds nothing.
_COUNTERS = {
    "low-occupancy": ("achieved_occupancy_pct", "verdict"),
    "uncoalesced-access": ("excessive_sectors_pct",),
}
# Every stored summary with findings has looked for these, though the earliest don't list their `quiet_findings`.
_FIRST_FINDINGS = {
    *("fp32-matmul", "misaligned-matmul", "low-occupancy", "uncoalesced-access", "opaque-graphs", "straggler"),
    *("pageable-copy", "exposed-copy", "exposed-communication", "host-sync", "input-stall", "launch-bound"),
}
_RECORDED_BY_STEPSIGHT = ("gc-pause", "throttling")


def blind_spot(finding: Finding, having: Run, lacking: Run) -> str | None:
    """How the two captures differ, if that alone could explain why `lacking` has no such finding."""
    rule, seen, unseen = _RULES.get(finding.id), having.summary, lacking.summary
    cause = rule.cause if rule else None
    if finding.id not in _FIRST_FINDINGS and not _looked_for(unseen, finding.id):
        return "One side's summary was made without looking for them"
    if rule and rule.needs_operators and not unseen.operators:
        return "One side has no operators"
    if finding.id in _RECORDED_BY_STEPSIGHT and unseen.steps.stage is None:
        return "One side was not recorded by stepsight"
    if rule and rule.needs_ncu and not _has_counters(unseen, finding, seen):
        return "Only one side has the counters of Nsight Compute that they need"
    if cause == "kernels" and _graphs_hide_more(unseen, seen):
        return "CUDA graphs hide one side's kernels"
    if cause == "copies" and _copies_lack_details(unseen):
        return "One side doesn't say which copies are pageable"
    if cause == "host" and _has_baseline(unseen) and not _has_baseline(seen):
        return "One side has no baseline, and its idle time includes the profiler's"
    if cause == "input" and not lacking.has_gpu and "data" not in unseen.phases:
        return "One side marks no `data` phase"
    if finding.id == "straggler" and not _compares_rank(unseen, finding.evidence.get("rank")):
        return "One side did not record the slow rank beside others"
    return None


def _looked_for(summary: Summary, id: str) -> bool:
    """A straggler can have taken over the time of a finding that was listed."""
    taken_over = (summary.ranks and summary.ranks.own_findings) or ()
    return id in summary.quiet_findings or any(each.id == id for each in taken_over)


def _has_counters(summary: Summary, finding: Finding, origin: Summary) -> bool:
    """For the kernel that the finding names or, if that is gone, for any. Its short name holds only in `origin`."""
    short_name = finding.evidence.get("kernel")
    meant = {normalized_name(row.name) for row in origin.kernel_rows if row.short_name == short_name}
    named = [row for row in summary.kernel_rows if normalized_name(row.name) in meant]
    fields = ("ncu_launches", *_COUNTERS.get(finding.id, ()))
    return any(all(getattr(row, field) is not None for field in fields) for row in named or summary.kernel_rows)


def _graphs_hide_more(summary: Summary, other: Summary) -> bool:
    """Whether its graphs are opaque, and hide a tenth more of the GPU's work than the other's."""

    def hidden_share(each: Summary) -> float:
        hidden = each.gpu.graph_ms or 0.0
        for finding in each.findings or ():
            if isinstance(missing := finding.evidence.get("unseen_ms"), float):
                hidden += missing
        return hidden / (hidden + (each.gpu.kernel_ms or 0)) if hidden > 0 else 0

    return hidden_share(summary) > hidden_share(other) + 0.1


def _copies_lack_details(summary: Summary) -> bool:
    return any(each.count and each.pageable_bytes is None for each in (summary.copies.h2d, summary.copies.d2h))


def _has_baseline(summary: Summary) -> bool:
    return bool(summary.serving.unprofiled_p50_ms if summary.serving else summary.steps.baseline_ms)


def _compares_rank(summary: Summary, rank: object) -> bool:
    recorded = [row.rank for row in summary.ranks.rows] if summary.ranks else []
    return len(recorded) > 1 and rank in recorded
