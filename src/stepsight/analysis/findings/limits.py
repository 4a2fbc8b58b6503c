"""What the findings' gains mean for one another, and where the CPU's pace ends them."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.findings.savings import gain_of, together

Claims = list[tuple[Rule, Claim]]

_STALLS = ("input", "copies", "communication", "pause")  # Causes whose time a profiler measures, and doesn't add to.
_OVERLAP_TO_MENTION = 0.2  # Of the smaller gain.


def limit_to_host_pace(claim: Claim, facts: Facts, least_ms: float) -> None:
    """Faster kernels only help until the host is the limit."""
    most_ms = math.inf
    if claim.saving is not None and facts.work is not None:
        most_ms = gain_of(claim.saving, facts.work, facts.losses).most_ms
    elif claim.gpu_only and facts.losses is not None:
        most_ms = facts.losses.slack_ms
    most_ms = max(most_ms, least_ms * 1.001)
    if claim.lost_ms > most_ms + least_ms:  # A smaller cut is not worth a sentence.
        claim.message += (
            f" The CPU's speed limits the gain. Once the CPU keeps up, this fix is worth {facts.time(claim.lost_ms)}."
        )
    if claim.lost_ms > most_ms:
        claim.evidence["unlimited_ms"] = claim.lost_ms
        claim.lost_ms = most_ms


def yield_to_stalls(claims: Claims, facts: Facts, doubtful_ms: float, least_ms: float) -> None:
    """Idle time that the profiler could have caused doesn't lift a finding over a stall that was measured."""
    stalls = [claim.lost_ms for rule, claim in claims if rule.cause in _STALLS and not claim.gpu_only]
    for claim in (claim for rule, claim in claims if rule.cause == "host"):
        doubted = min(doubtful_ms, claim.lost_ms)
        doubtful_ms -= doubted
        sure_ms = max(claim.lost_ms - doubted, least_ms)
        if any(sure_ms < stall_ms <= claim.lost_ms for stall_ms in stalls):
            claim.message += f" The gain shown is a minimum, and may reach {facts.time(claim.lost_ms)}."
            claim.evidence["at_most_ms"] = claim.lost_ms
            claim.lost_ms = sure_ms


def mention_overlaps(claims: Claims, facts: Facts) -> None:
    """Tell each finding which others would win the same time."""
    savings = {rule.id: claim.saving.ms.clip(lower=0) for rule, claim in claims if claim.saving is not None}
    gains_ms = {rule.id: claim.lost_ms for rule, claim in claims}  # Less than the saving where the CPU is the limit.
    shared: dict[str, dict[str, float]] = {id: {} for id in savings}
    for (one, its_ms), (other, others_ms) in combinations(savings.items(), 2):
        both_ms = np.minimum(its_ms, others_ms).sum()
        if both_ms > _OVERLAP_TO_MENTION * min(its_ms.sum(), others_ms.sum()):
            shared[one][other] = shared[other][one] = min(both_ms * facts.kernel_scale, gains_ms[one], gains_ms[other])
    for rule, claim in claims:
        if others := shared.get(rule.id):
            listed = ", and ".join(f"with that of {code(id)} by {facts.time(ms)}" for id, ms in others.items())
            claim.message += f" The gain overlaps {listed}."
            claim.evidence["overlaps"] = ", ".join(others)


def attainable_ms(claims: Claims, facts: Facts, whole_ms: float) -> float:
    """The window with all these fixes. Only savings in kernels overlap: other time is given out once already."""
    if facts.losses is None:
        return whole_ms - sum(claim.lost_ms for _, claim in claims)
    working = [claim for rule, claim in claims if rule.cause == "kernels" or claim.gpu_only]
    idle_ms = sum(claim.lost_ms for rule, claim in claims if rule.cause != "kernels" and not claim.gpu_only)
    idle_ms -= sum(float(claim.evidence.get("shared_ms", 0)) for _, claim in claims)
    working_ms = sum(_unlimited_ms(claim) for claim in working if claim.saving is None)
    most_ms = facts.losses.slack_ms
    if facts.work is not None and (savings := [claim.saving for claim in working if claim.saving is not None]):
        gain = gain_of(together(savings), facts.work, facts.losses)
        working_ms, most_ms = working_ms + gain.kernel_ms, gain.most_ms
    if any(rule.id == "launch-bound" for rule, _ in claims):  # Its fix takes the host's pace out of the way.
        most_ms = math.inf
    best_ms = max((claim.lost_ms - claim.rare_ms for _, claim in claims), default=0)
    return max(whole_ms - max(idle_ms + min(working_ms, most_ms), best_ms), 0)


def _unlimited_ms(claim: Claim) -> float:
    return float(claim.evidence.get("unlimited_ms", claim.lost_ms))
