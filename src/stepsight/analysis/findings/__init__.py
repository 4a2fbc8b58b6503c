"""Runs every rule on a window, and ranks what they find by its gain. docs/findings.md says how to add a rule."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module

from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.units import pct
from stepsight.summary.figures import Finding

# The modules of this package that have `RULES`. Findings with equal gains keep this order.
RULE_MODULES = (
    "matmul",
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
_STALLS = ("input", "copies", "communication", "pause")  # Causes whose time a profiler measures, and doesn't add to.


def findings_of(facts: Facts) -> list[Finding]:
    """The findings, largest gain first. What the other rules found goes into `summary.quiet_findings`.

    From ncu alone there is no window, and the kernels' time stands for it.
    """
    summary, losses = facts.summary, facts.losses
    window_ms = (summary.gpu.kernel_ms if summary.window_ms is None else summary.window_ms) or 0
    least_ms = window_ms * QUIET_BELOW_PCT / 100
    claims = [(rule, claim) for rule in RULES if (claim := rule.find(facts)) is not None]
    costs = {rule.id: 0.0 for rule in RULES} | {rule.id: round(max(claim.lost_ms, 0), 6) for rule, claim in claims}
    for _, claim in claims:
        if claim.gpu_only and losses is not None:
            _limit_gain(claim, facts, most_ms=max(losses.slack_ms, least_ms * 1.001))
    if losses is not None:
        _yield_to_stalls(claims, facts, losses.doubtful_ms, least_ms)
    whole_ms = window_ms if losses is None else losses.unprofiled_ms
    if summary.unprofiled.step_ms and summary.steps.count:
        whole_ms = summary.unprofiled.step_ms * summary.steps.count
    findings = ranked(
        Finding(
            id=rule.id,
            lost_ms=round(claim.lost_ms, 6),
            message=claim.message,
            fix=claim.fix,
            title=claim.title,
            lost_pct=pct(claim.lost_ms, whole_ms),
            evidence={key: round(n, 4) if isinstance(n, float) else n for key, n in claim.evidence.items()},
        )
        for rule, claim in claims
        if claim.always_shown or claim.lost_ms >= least_ms > 0
    )
    listed = {finding.id for finding in findings}
    summary.quiet_findings = {id: cost for id, cost in costs.items() if id not in listed}
    return findings


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Largest gain first. One that says what the capture hides has no gain, and goes by how much is hidden."""

    def weight(finding: Finding) -> float:
        hidden_ms = finding.evidence.get("hidden_ms")
        return hidden_ms * _GAIN_IN_HIDDEN_TIME if isinstance(hidden_ms, float) else finding.lost_ms

    return sorted(findings, key=weight, reverse=True)


def _limit_gain(claim: Claim, facts: Facts, most_ms: float) -> None:
    """Faster kernels only help until the host is the limit."""
    if claim.lost_ms > most_ms:
        claim.message += (
            f" The host's own pace limits the gain; once it keeps up, this is worth {facts.time(claim.lost_ms)}."
        )
        claim.evidence["unlimited_ms"] = claim.lost_ms
        claim.lost_ms = most_ms


def _yield_to_stalls(claims: list[tuple[Rule, Claim]], facts: Facts, doubtful_ms: float, least_ms: float) -> None:
    """Idle time that the profiler could have caused doesn't lift a finding over a stall that was measured."""
    stalls = [claim.lost_ms for rule, claim in claims if rule.cause in _STALLS and not claim.gpu_only]
    for claim in (claim for rule, claim in claims if rule.cause == "host"):
        doubted = min(doubtful_ms, claim.lost_ms)
        doubtful_ms -= doubted
        sure_ms = max(claim.lost_ms - doubted, least_ms)
        if any(sure_ms < stall_ms <= claim.lost_ms for stall_ms in stalls):
            claim.message += f" The gain given is the least to expect, and it may reach {facts.time(claim.lost_ms)}."
            claim.evidence["at_most_ms"] = claim.lost_ms
            claim.lost_ms = sure_ms
