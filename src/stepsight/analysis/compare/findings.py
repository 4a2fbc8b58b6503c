"""Which findings were fixed, which are new, and which remain."""

from __future__ import annotations

from typing import Literal

from stepsight.analysis.compare.run import Run
from stepsight.analysis.compare.visibility import blind_spot
from stepsight.analysis.findings import QUIET_BELOW_PCT
from stepsight.summary.comparison import FindingChange
from stepsight.summary.figures import Finding

# A finding's cost has changed if it moved by more than both of these.
_LEAST_OF_STEP_PCT = 1
_LEAST_OF_COST_PCT = 25


def finding_changes(before: Run, after: Run, notes: list[str]) -> list[FindingChange] | None:
    """A finding is fixed or new only if both sides could have seen it, and its cost changed."""
    old, new = before.summary.findings, after.summary.findings
    if old is None or new is None:
        lacking = [name for name, found in (("before", old), ("after", new)) if found is None]
        notes.append(f"Findings are not compared, since none were looked for {' or '.join(lacking)}.")
        return None
    if (before.unit, before.is_ncu, before.has_gpu) != (after.unit, after.is_ncu, after.has_gpu):
        notes.append("Findings are not compared, since captures of different kinds show different faults.")
        return None
    then, now = ({finding.id: finding for finding in found} for found in (old, new))
    rows, left_out = [], dict[str, list[str]]()
    for id, finding in (then | now).items():
        status: Literal["fixed", "new", "remaining", "unclear"] = "remaining"
        if id not in then or id not in now:
            having, lacking_run = (before, after) if id in then else (after, before)
            if reason := blind_spot(finding, having, lacking_run):
                left_out.setdefault(reason, []).append(id)
                continue
            if _costs_clearly_more(finding, having, lacking_run):
                status = "fixed" if id in then else "new"
            else:
                status = "unclear"
        old_ms, new_ms = _gain(before, then.get(id), id), _gain(after, now.get(id), id)
        rows.append(FindingChange(id, status, title=finding.title, fix=finding.fix, before_ms=old_ms, after_ms=new_ms))
    notes += [f"{reason}, so these findings are left out: {', '.join(ids)}." for reason, ids in left_out.items()]
    return sorted(rows, key=lambda row: -max(row.before_ms or 0, row.after_ms or 0))


def _costs_clearly_more(finding: Finding, having: Run, lacking: Run) -> bool:
    cost = _cost(finding) * having.scale
    least = max(_whole_ms(having) * having.scale * _LEAST_OF_STEP_PCT, cost * _LEAST_OF_COST_PCT) / 100
    return cost - _most_unlisted_cost(lacking, finding.id) * lacking.scale > least


def _cost(finding: Finding) -> float:
    """Its gain, before that was cut to the host's pace."""
    uncut = finding.evidence.get("unlimited_ms")
    return uncut if isinstance(uncut, float) else finding.lost_ms


def _most_unlisted_cost(run: Run, id: str) -> float:
    """The most that a finding can cost, over the window, in a run that doesn't list it."""
    summary = run.summary
    for finding in (summary.ranks and summary.ranks.own_findings) or ():
        if finding.id == id:  # A straggler has taken over its time.
            return _cost(finding)
    return summary.quiet_findings.get(id, _whole_ms(run) * QUIET_BELOW_PCT / 100)


def _whole_ms(run: Run) -> float:
    return (run.summary.gpu.kernel_ms if run.is_ncu else run.summary.window_ms) or 0


def _gain(run: Run, listed: Finding | None, id: str) -> float | None:
    total = listed.lost_ms if listed else run.summary.quiet_findings.get(id) or None
    return None if total is None else round(total * run.scale, 6)
