"""Nsight Compute's figures as rows of text."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.summary import Summary
from stepsight.summary.figures import Advice, Kernel
from stepsight.summary.formats import as_pct


class Details(NamedTuple):
    """One kernel's counters and NVIDIA's advice on it, as the page lists them."""

    kernel: str
    facts: list[str]
    advice: list[tuple[str, str]]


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
