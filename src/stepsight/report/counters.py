"""Nsight Compute's figures as rows of text."""

from __future__ import annotations

import re

from stepsight.summary import Summary
from stepsight.summary.figures import Advice, Kernel
from stepsight.summary.formats import as_pct

# What follows each verdict.
VERDICTS = {
    "compute-bound": ": its instructions set its pace",
    "memory-bound": ": moving its data sets its pace",
    "latency-bound": ": it mostly waits, and uses neither compute nor memory well",
}
# The rules whose ids are not plain once they are cut into words.
_RULE_NAMES = {
    "CPIStall": "Warp stalls",
    "FPInstructions": "Floating-point instructions",
    "PCSamplingData": "Too few samples",
    "SOLBottleneck": "Speed of Light bottleneck",
    "SOLFPRoofline": "Floating-point roofline",
}
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])")


def measured(summary: Summary) -> list[Kernel]:
    return [kernel for kernel in summary.kernel_rows if kernel.ncu_launches]


def rule_name(advice: Advice) -> str:
    """NVIDIA's title. Many rules have none, and an id such as `IssueSlotUtilization` is then cut into words."""
    return advice.title or _RULE_NAMES.get(advice.rule) or _WORD_START.sub(" ", advice.rule)


def advice_title(advice: Advice) -> str:
    scope = "local " if advice.speedup_scope == "local" else ""
    estimate = "" if advice.speedup_pct is None else f" (estimated {scope}speedup {as_pct(advice.speedup_pct)})"
    return rule_name(advice) + estimate


def stalls(kernel: Kernel) -> str | None:
    return ", ".join(f"{each.reason.replace('_', ' ')} {as_pct(each.pct)}" for each in kernel.stalls or ()) or None


def facts(kernel: Kernel) -> list[str]:
    """Each counter that was measured, and the hottest source lines."""
    figures = (
        ("launches measured: {}", kernel.ncu_launches),
        ("grid: {}", " x ".join(map(str, kernel.grid)) if kernel.grid else None),
        ("block: {}", " x ".join(map(str, kernel.block)) if kernel.block else None),
        ("theoretical occupancy: {:.1f}%", kernel.theoretical_occupancy_pct),
        ("achieved occupancy: {:.1f}%", kernel.achieved_occupancy_pct),
        ("compute throughput: {:.1f}%", kernel.compute_pct),
        ("memory throughput: {:.1f}%", kernel.memory_pct),
        ("tensor activity: {:.1f}%", kernel.tensor_active_pct),
        ("occupancy is limited by: {}", kernel.occupancy_limit),
        ("tensor operations: {:,}", kernel.tensor_ops),
        ("DRAM bandwidth: {:.1f} GB/s", kernel.dram_gb_per_s),
        ("L1 hit rate: {:.1f}%", kernel.l1_hit_pct),
        ("L2 hit rate: {:.1f}%", kernel.l2_hit_pct),
        ("cycles in which a scheduler issued: {:.1f}%", kernel.issue_active_pct),
        ("active warps per scheduler: {:.2f}", kernel.active_warps),
        ("eligible warps per scheduler: {:.2f}", kernel.eligible_warps),
        ("stalls: {}", stalls(kernel)),
        ("excessive sectors: {:,}", kernel.excessive_sectors),
    )
    lines = [
        f"{as_pct(each.samples_pct)} of samples at {each.file}:{each.line} {each.text or ''}"
        for each in kernel.source_lines or ()
    ]
    return [text.format(value) for text, value in figures if value is not None] + lines
