"""What to fix first. A rule is a function in this package that is given the facts and yields a `Claim`."""

from __future__ import annotations

from collections.abc import Iterable

from stepsight.analysis.breakdown import Parts
from stepsight.analysis.findings import counters, host, matmul, transfers
from stepsight.analysis.findings.facts import Claim, Facts
from stepsight.analysis.findings.losses import find_losses
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import pct
from stepsight.readers.tables import Capture
from stepsight.summary import Finding, Summary

QUIET_BELOW_PCT = 2

KERNEL_RULES = (matmul.fp32_matmul, matmul.misaligned_matmul, counters.low_occupancy, counters.uncoalesced_access)
TIMELINE_RULES = (
    host.input_stall,
    host.host_sync,
    host.launch_bound,
    transfers.pageable_copy,
    transfers.exposed_copy,
    transfers.exposed_communication,
    host.opaque_graphs,
)


def timeline_findings(capture: Capture, scope: Scope, summary: Summary, parts: dict[int, Parts]) -> list[Finding]:
    losses = find_losses(capture, scope, summary, parts)
    facts = Facts(summary, scope.counted, losses.kernel_scale)
    claims = [claim for rule in KERNEL_RULES for claim in rule(facts)]
    claims += [claim for rule in TIMELINE_RULES for claim in rule(facts, losses)]
    least_ms = (summary.window_ms or 0) * QUIET_BELOW_PCT / 100
    for claim in claims:
        # Faster kernels only help until the host is the limit.
        if claim.needs_slack and claim.lost_ms > (most_ms := max(losses.slack_ms, least_ms * 1.001)):
            claim.message += (
                f" The host's own pace limits the gain; once it keeps up, this is worth {facts.time(claim.lost_ms)}."
            )
            claim.evidence["unlimited_ms"], claim.lost_ms = claim.lost_ms, most_ms
    return _rank(claims, least_ms, losses.unprofiled_ms)


def kernel_findings(summary: Summary) -> list[Finding]:
    """From ncu alone. Its kernels' time stands for the window."""
    total_ms = summary.gpu.kernel_ms or 0
    claims = [claim for rule in KERNEL_RULES for claim in rule(Facts(summary, None, 1))]
    return _rank(claims, total_ms * QUIET_BELOW_PCT / 100, total_ms)


def host_findings(summary: Summary) -> list[Finding]:
    """With no GPU activity, only the input can be judged."""
    window_ms = summary.window_ms or 0
    return _rank(host.slow_input(Facts(summary, None, 1)), window_ms * QUIET_BELOW_PCT / 100, window_ms)


def _rank(claims: Iterable[Claim], least_ms: float, whole_ms: float) -> list[Finding]:
    return [
        Finding(
            id=claim.id,
            lost_ms=round(claim.lost_ms, 6),
            message=claim.message,
            fix=claim.fix,
            title=claim.title,
            lost_pct=pct(claim.lost_ms, whole_ms),
            evidence={key: round(n, 4) if isinstance(n, float) else n for key, n in claim.evidence.items()},
        )
        for claim in sorted(claims, key=lambda claim: -claim.lost_ms)
        if claim.always or claim.lost_ms >= least_ms > 0
    ]
