"""Runs every rule on a window, and ranks what they find by its gain. docs/how-it-works.md shows how to add one."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module

from stepsight.analysis.findings.limits import attainable_ms, limit_to_host_pace, mention_overlaps, yield_to_stalls
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.units import pct
from stepsight.summary.figures import Finding
from stepsight.system.messages import attempt_quietly

# The modules of this package that have `RULES`. Findings with equal gains keep this order.
RULE_MODULES = (
    "waste.precision",
    "waste.alignment",
    "waste.attention",
    "waste.layout",
    "waste.fusion",
    "waste.optimizer",
    "waste.recomputation",
    "counters",
    "throttling",
    "recompilation",
    "collector",
    "allocator",
    "input",
    "launches",
    "syncs",
    "graphs",
    "transfers",
)
RULES: list[Rule] = [rule for name in RULE_MODULES for rule in import_module(f"{__name__}.{name}").RULES]

QUIET_BELOW_PCT = 2
_GAIN_IN_HIDDEN_TIME = 0.2  # For ranking alone: the share of time that nobody has looked into that a fix might win.
RULE_FAILED = "The check for {} failed, so that finding may be missing. Summarize with STEPSIGHT_DEBUG=1 to see why."


def add_findings(facts: Facts) -> None:
    """Give the summary its findings, largest gain first, the costs too small to list, and the attainable step.

    From ncu alone there is no window, and the kernels' time stands for it.
    """
    summary, losses = facts.summary, facts.losses
    window_ms = (summary.gpu.kernel_ms if summary.window_ms is None else summary.window_ms) or 0
    whole_ms = window_ms if losses is None else losses.unprofiled_ms
    if summary.unprofiled.step_ms and summary.steps.count:
        whole_ms = summary.unprofiled.step_ms * summary.steps.count
    least_ms = (window_ms - (0 if losses is None else losses.one_off_ms)) * QUIET_BELOW_PCT / 100

    found = _run_rules(facts)
    claims = [(rule, claim) for rule, claim in found.items() if claim is not None]
    costs = {rule.id: round(max(float(claim.lost_ms if claim else 0), 0.0), 6) for rule, claim in found.items()}
    for _, claim in claims:
        limit_to_host_pace(claim, facts, least_ms)
    if losses is not None:
        yield_to_stalls(claims, facts, losses.doubtful_ms, least_ms)
    listed = [(rule, claim) for rule, claim in claims if claim.always_shown or claim.lost_ms >= least_ms > 0]
    mention_overlaps(listed, facts)

    summary.findings = ranked(_finding(rule, claim, whole_ms) for rule, claim in listed)
    summary.quiet_findings = {id: cost for id, cost in costs.items() if all(rule.id != id for rule, _ in listed)}
    if summary.window_ms is not None and summary.steps.count and not facts.serving:
        summary.attainable_step_ms = round(float(attainable_ms(listed, facts, whole_ms)) / summary.steps.count, 4)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Largest gain first. One that says what the capture hides has no gain, and goes by how much is hidden."""

    def weight(finding: Finding) -> float:
        hidden_ms = finding.evidence.get("hidden_ms")
        return hidden_ms * _GAIN_IN_HIDDEN_TIME if isinstance(hidden_ms, float) else finding.lost_ms

    return sorted(findings, key=weight, reverse=True)


def _run_rules(facts: Facts) -> dict[Rule, Claim | None]:
    """A fault in one rule must not cost the window its summary. That rule is left out, with a note."""
    found = {}
    for rule in RULES:
        with attempt_quietly(f"check for {rule.id}"):
            found[rule] = rule.find(facts)
        if rule not in found and (note := RULE_FAILED.format(rule.id)) not in facts.summary.notes:
            facts.summary.notes.append(note)
    return found


def _finding(rule: Rule, claim: Claim, whole_ms: float) -> Finding:
    return Finding(
        id=rule.id,
        lost_ms=round(float(claim.lost_ms), 6),
        message=claim.message,
        fix=claim.fix,
        title=claim.title,
        lost_pct=pct(float(claim.lost_ms), whole_ms + claim.rare_ms),
        evidence={key: round(float(n), 4) if isinstance(n, float) else n for key, n in claim.evidence.items()},
    )
