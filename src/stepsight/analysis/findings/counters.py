"""Findings from Nsight Compute's counters. A kernel goes to the one that wins more, unless it is a slow matmul."""

from __future__ import annotations

from stepsight.analysis.findings.rule import Claim, Facts, Rule, code, time_of
from stepsight.analysis.findings.waste.slow_products import kind_of
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.launch_figures import LATENCY_BOUND_BELOW_PCT
from stepsight.summary.figures import Evidence, Kernel

LOW_OCCUPANCY_PCT = 30
MANY_EXCESSIVE_SECTORS_PCT = 20


def low_occupancy(facts: Facts) -> Claim | None:
    gains = _gains(facts, occupancy=True)
    if not gains:
        return None
    worst = gains[0][1]
    achieved, possible = worst.achieved_occupancy_pct or 0, worst.theoretical_occupancy_pct
    message = (
        f"{code(worst.short_name)} keeps only {achieved:.0f}% of the warps active, and reaches "
        f"{worst.compute_pct:.0f}% of peak compute and {worst.memory_pct:.0f}% of peak memory throughput."
    )
    if possible is not None and possible < 2 * achieved and worst.occupancy_limit:
        message += f" Its {worst.occupancy_limit} allow {possible:.0f}% at most."
        fix = (
            "In a kernel of your own, use smaller tiles or fewer `num_stages`, so that more blocks fit on an SM. "
            'For torch\'s, try `torch.compile(model, mode="max-autotune")`.'
        )
    else:
        fix = (
            "Give each launch more work: raise the batch size, batch small tensors together (`fused=True` in the "
            "optimizer), or let `torch.compile(model)` fuse the kernels."
        )
    figures: Evidence = {"achieved_occupancy_pct": achieved}
    return _claim(facts, gains, title="Kernels leave the GPU mostly empty", message=message, fix=fix, figures=figures)


def uncoalesced_access(facts: Facts) -> Claim | None:
    gains = _gains(facts, occupancy=False)
    if not gains:
        return None
    worst = gains[0][1]
    wasted = worst.excessive_sectors_pct or 0
    message = f"{wasted:.0f}% of the memory sectors that {code(worst.short_name)} moves are not needed."
    if worst.source_lines:
        line = worst.source_lines[0]
        message += f" Its hottest line is {code(f'{line.file}:{line.line}')}."
    fix = (
        "Make neighbouring threads read neighbouring addresses: keep tensors in the layout in which they are used, "
        "call `.contiguous()` once on a transposed tensor that is used often, or let `torch.compile(model)` fuse it."
    )
    figures: Evidence = {"excessive_sectors_pct": wasted}
    return _claim(facts, gains, title="Memory accesses are scattered", message=message, fix=fix, figures=figures)


def _gains(facts: Facts, occupancy: bool) -> list[tuple[float, Kernel]]:
    gains = []
    for row in facts.summary.kernel_rows:
        if row.ms and row.ncu_launches and not is_communication(row.name) and kind_of(row) is None:
            by_occupancy, by_access = _share_by_occupancy(row), _share_by_access(row)
            if (share := max(by_occupancy, by_access)) and occupancy == (by_occupancy > by_access):
                gains.append((share * row.ms, row))
    return sorted(gains, key=lambda pair: -pair[0])


def _share_by_occupancy(row: Kernel) -> float:
    """Tensor-core kernels hide latency with few warps by design. The others may reach the verdict's line, or double."""
    if row.tensor_core or row.verdict != "latency-bound" or (row.achieved_occupancy_pct or 100) >= LOW_OCCUPANCY_PCT:
        return 0
    return min(1 - max(row.compute_pct or 0, row.memory_pct or 0) / LATENCY_BOUND_BELOW_PCT, 0.5)


def _share_by_access(row: Kernel) -> float:
    """The wasted share of the time in which memory was busy. Where that was not measured, it is taken as half."""
    wasted = row.excessive_sectors_pct or 0
    busy = 50 if row.memory_pct is None else min(row.memory_pct, 100)
    return wasted / 100 * busy / 100 if wasted >= MANY_EXCESSIVE_SECTORS_PCT else 0


def _claim(
    facts: Facts, gains: list[tuple[float, Kernel]], *, title: str, message: str, fix: str, figures: Evidence
) -> Claim:
    rows = [row for _, row in gains]
    takes = f"This kernel and {len(rows) - 1} more like it take" if len(rows) > 1 else "This kernel takes"
    message += f" {takes} {facts.time(time_of(rows))}."
    lost_ms = sum(gain for gain, _ in gains) * facts.kernel_scale
    evidence: Evidence = {"kernel_ms": time_of(rows), "kernels": len(rows), "kernel": rows[0].short_name, **figures}
    return Claim(title=title, lost_ms=lost_ms, message=message, fix=fix, evidence=evidence, gpu_only=True)


RULES = [
    Rule("low-occupancy", low_occupancy, cause="kernels", needs_ncu=True),
    Rule("uncoalesced-access", uncoalesced_access, cause="kernels", needs_ncu=True),
]
