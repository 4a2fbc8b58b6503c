"""Runs every rule on a window, and ranks what they find by its gain. docs/findings.md says how to add a rule."""

from __future__ import annotations

from importlib import import_module

from stepsight.analysis.findings.losses import Losses
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.units import pct
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.figures import Finding

# The modules of this package that have `RULES`. Findings with equal gains keep this order.
RULE_MODULES = (
    "matmul",
    "counters",
    "host",
    "transfers",
)
RULES: list[Rule] = [rule for name in RULE_MODULES for rule in import_module(f"{__name__}.{name}").RULES]

QUIET_BELOW_PCT = 2


def findings_of(summary: Summary, counted: Capture | None = None, losses: Losses | None = None) -> list[Finding]:
    """The findings, largest gain first. From ncu alone there is no window, and the kernels' time stands for it."""
    facts = Facts(summary, counted, losses)
    window_ms = (summary.gpu.kernel_ms if summary.window_ms is None else summary.window_ms) or 0
    least_ms = window_ms * QUIET_BELOW_PCT / 100
    claims = [(rule, claim) for rule in RULES if (claim := rule.find(facts)) is not None]
    for _, claim in claims:
        if claim.gpu_only and losses is not None:
            _limit_gain(claim, facts, most_ms=max(losses.slack_ms, least_ms * 1.001))
    return [
        Finding(
            id=rule.id,
            lost_ms=round(claim.lost_ms, 6),
            message=claim.message,
            fix=claim.fix,
            title=claim.title,
            lost_pct=pct(claim.lost_ms, window_ms if losses is None else losses.unprofiled_ms),
            evidence={key: round(n, 4) if isinstance(n, float) else n for key, n in claim.evidence.items()},
        )
        for rule, claim in sorted(claims, key=lambda pair: -pair[1].lost_ms)
        if claim.always_shown or claim.lost_ms >= least_ms > 0
    ]


def _limit_gain(claim: Claim, facts: Facts, most_ms: float) -> None:
    """Faster kernels only help until the host is the limit."""
    if claim.lost_ms > most_ms:
        claim.message += (
            f" The host's own pace limits the gain; once it keeps up, this is worth {facts.time(claim.lost_ms)}."
        )
        claim.evidence["unlimited_ms"] = claim.lost_ms
        claim.lost_ms = most_ms
