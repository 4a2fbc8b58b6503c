"""Nsight Compute's figures as rows of text."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.summary import Advice, Kernel, Summary
from stepsight.summary.formats import NOT_MEASURED, as_pct

COLUMNS = ["measured by ncu", "bound by", "compute", "memory", "tensor", "occupancy"]


class Details(NamedTuple):
    """One kernel's counters and NVIDIA's advice on it, as the page lists them."""

    kernel: str
    facts: list[str]
    advice: list[tuple[str, str]]


def rows(summary: Summary) -> list[list[str]]:
    found = [
        [
            kernel.short_name,
            (kernel.verdict or NOT_MEASURED).removesuffix("-bound"),
            *map(as_pct, (kernel.compute_pct, kernel.memory_pct, kernel.tensor_active_pct)),
            as_pct(kernel.achieved_occupancy_pct),
        ]
        for kernel in measured(summary)
    ]
    return [row for row in found if set(row[1:]) != {NOT_MEASURED}]


def best_advice(summary: Summary, most: int) -> list[list[str]]:
    """The kernels with the most time to win by NVIDIA's estimate. A local estimate isn't one of the kernel's time."""
    first = [(kernel, kernel.advice[0]) for kernel in summary.kernel_rows if kernel.advice]
    timed = [(kernel, advice) for kernel, advice in first if advice.speedup_scope == "global" and advice.speedup_pct]
    timed.sort(key=lambda pair: -(pair[0].ms or 0) * (pair[1].speedup_pct or 0))
    return [[kernel.short_name, each.title or each.rule, as_pct(each.speedup_pct)] for kernel, each in timed[:most]]


def details(summary: Summary, most: int) -> list[Details]:
    return [
        Details(kernel.short_name, _facts(kernel), [(advice_title(each), each.message) for each in kernel.advice or ()])
        for kernel in measured(summary)[:most]
    ]


def measured(summary: Summary) -> list[Kernel]:
    return [kernel for kernel in summary.kernel_rows if kernel.ncu_launches]


def advice_title(advice: Advice) -> str:
    scope = "local " if advice.speedup_scope == "local" else ""
    estimate = "" if advice.speedup_pct is None else f" (estimated {scope}speedup {as_pct(advice.speedup_pct)})"
    return (advice.title or advice.rule) + estimate


def stalls(kernel: Kernel) -> str | None:
    return ", ".join(f"{each.reason.replace('_', ' ')} {as_pct(each.pct)}" for each in kernel.stalls or ()) or None


def _facts(kernel: Kernel) -> list[str]:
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
