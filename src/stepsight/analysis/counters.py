"""From Nsight Compute's launches to kernel rows, and to a summary of their own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from stepsight.analysis import launch_figures as figures
from stepsight.analysis.findings import add_findings
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.kernels import judge_by_name, longest_first
from stepsight.analysis.model.categories import categories_by_name
from stepsight.analysis.model.workload import workload_by_name
from stepsight.analysis.short_names import short_names
from stepsight.analysis.tensor import time_shares
from stepsight.analysis.units import ms, pct
from stepsight.readers.ncu import metrics
from stepsight.readers.ncu.launches import Counters, Launch, Line
from stepsight.summary import Summary
from stepsight.summary.figures import Gpu, Kernel, Ncu, Source, SourceLine, Stall, Steps

MAX_STALLS = 3
MAX_LINES = 5

Weighted = list[tuple[Launch, float]]  # Each launch with the nanoseconds that it stands for.
Weigh = Callable[[list[Launch]], Weighted]
_Figure = Callable[[Launch], Any]


def _metric(name: str) -> _Figure:
    return lambda launch: launch.metrics.get(name)


_MEANS: dict[str, _Figure] = {
    "tensor_active_pct": figures.tensor_activity,
    "compute_pct": _metric(metrics.COMPUTE),
    "memory_pct": _metric(metrics.MEMORY),
    "theoretical_occupancy_pct": _metric(metrics.THEORETICAL_OCCUPANCY),
    "achieved_occupancy_pct": _metric(metrics.ACHIEVED_OCCUPANCY),
    "dram_gb_per_s": figures.dram_gb_per_s,
    "l1_hit_pct": _metric(metrics.L1_HITS),
    "l2_hit_pct": _metric(metrics.L2_HITS),
    "issue_active_pct": _metric(metrics.ISSUE_ACTIVE),
    "active_warps": _metric(metrics.ACTIVE_WARPS),
    "eligible_warps": _metric(metrics.ELIGIBLE_WARPS),
}
_HOW_TO_COLLECT: list[tuple[str, _Figure, str]] = [
    ("duration", _metric(metrics.DURATION), f"--metrics {metrics.DURATION}"),
    ("compute throughput", _MEANS["compute_pct"], "--section SpeedOfLight"),
    ("memory throughput", _MEANS["memory_pct"], "--section SpeedOfLight"),
    ("tensor activity", figures.tensor_activity, f"--metrics {metrics.TENSOR}"),
    ("tensor operations", figures.tensor_ops, "--metrics 'regex:sm__ops_path_tensor_src_.*[.]sum$'"),
    ("DRAM bandwidth", figures.dram_gb_per_s, "--section MemoryWorkloadAnalysis"),
    ("L1 hit rate", _MEANS["l1_hit_pct"], "--section MemoryWorkloadAnalysis"),
    ("L2 hit rate", _MEANS["l2_hit_pct"], "--section MemoryWorkloadAnalysis"),
    ("scheduler statistics", _MEANS["eligible_warps"], "--section SchedulerStats"),
    ("stall reasons", figures.stall_shares, "--section WarpStateStats"),
    ("occupancy", _MEANS["achieved_occupancy_pct"], "--section Occupancy"),
    ("excessive sectors", figures.excessive_sectors, "--section SourceCounters"),
    ("NVIDIA's advice", lambda launch: launch.advice, "any --section, in the .ncu-rep or its details page"),
]


def analyse_counters(counters: Counters, file: str) -> Summary:
    everything = by_duration(counters.launches)
    notes = [
        *counters.notes,
        "ncu runs each launch alone, so there is no step time, GPU busy time, phase, copy, operator or layer. "
        "`stepsight run --deep` adds them.",
        *describe_gaps(counters),
    ]
    kernels = by_name(counters.launches)
    short = short_names(kernels)
    rows = longest_first([_row(name, short[name], own, counters) for name, own in kernels.items()])
    durations = [row.ms for row in rows if row.ms is not None]
    capabilities = {launch.capability for launch in counters.launches if launch.capability}
    summary = Summary(
        source=Source("ncu", file),
        window_ms=None,
        steps=Steps(),
        phases={},
        gpu=Gpu(
            kernel_count=sum(row.count for row in rows),
            kernel_ms=round(sum(durations), 6) if durations else None,
            devices=list(dict.fromkeys(launch.device for launch in counters.launches if launch.device)),
            compute_capability=min((major + minor / 10 for major, minor in capabilities), default=None),
        ),
        tensor=time_shares(rows, opaque_ms=0),
        ncu=Ncu(file, sum(row.count for row in rows), None, tensor_ms(everything) if durations else None),
        categories=categories_by_name(rows) if durations else {},
        kernel_rows=rows,
        notes=notes,
    )
    summary.tensor.active_pct = mean(everything, figures.tensor_activity)
    summary.tensor.evidence = "counters" if has_tensor_counters(counters) else "names"
    add_findings(Facts(summary, work=workload_by_name(summary.kernel_rows)))
    return summary


def add_steps(summary: Summary, steps: dict[str, Any]) -> None:
    """Tell an ncu summary which window it is of."""
    summary.steps = Steps(**steps)
    add_findings(Facts(summary, work=workload_by_name(summary.kernel_rows)))
    if summary.steps.count is None:
        summary.notes.append("The launches are not those of whole steps, so the figures are totals, not per step.")


def by_name(launches: Iterable[Launch]) -> dict[str, list[Launch]]:
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.name].append(launch)
    return groups


def by_duration(launches: list[Launch]) -> Weighted:
    """With no durations at all, each launch counts the same."""
    missing = 0 if any(launch.metrics.get(metrics.DURATION) for launch in launches) else 1
    return [(launch, launch.count * (launch.metrics.get(metrics.DURATION) or missing)) for launch in launches]


def mean(weighted: Weighted, figure: _Figure) -> float | None:
    known = [(value, weight) for launch, weight in weighted if (value := figure(launch)) is not None]
    total = sum(weight for _, weight in known)
    return round(sum(value * weight for value, weight in known) / total, 4) if total else None


def tensor_ms(weighted: Weighted) -> float | None:
    known = [value * time for launch, time in weighted if (value := figures.tensor_activity(launch)) is not None]
    return ms(sum(known) / 100) if known else None


def has_tensor_counters(counters: Counters) -> bool:
    both = (figures.tensor_activity, figures.did_tensor_ops)
    return any(figure(launch) is not None for launch in counters.launches for figure in both)


def fill_row(row: Kernel, launches: list[Launch], weigh: Weigh, counters: Counters) -> None:
    """Put a kernel's counters in its row. What ncu did not measure stays as it is.

    Launches can differ in what was collected, so for each figure, those that have it are weighed among themselves.
    """

    def having(figure: _Figure) -> Weighted:
        return weigh([launch for launch in launches if figure(launch) is not None])

    def of_main_launch(figure: _Figure) -> Any:
        weighted = having(figure)
        return figure(max(weighted, key=lambda pair: pair[1])[0]) if weighted else None

    for field, figure in _MEANS.items():
        if (value := mean(having(figure), figure)) is not None:
            setattr(row, field, value)
    did_ops = [did for launch in launches if (did := figures.did_tensor_ops(launch)) is not None]
    if did_ops:
        row.tensor_core = any(did_ops)
    elif row.tensor_core is None:
        row.tensor_core = judge_by_name(row.name, row.tensor_active_pct)
    row.ncu_launches = sum(launch.count for launch in launches)
    row.verdict = figures.verdict(row.compute_pct, row.memory_pct)
    row.occupancy_limit = of_main_launch(figures.occupancy_limit)
    row.tensor_ops = _total(launches, figures.tensor_ops)
    row.excessive_sectors = _total(launches, figures.excessive_sectors)
    if row.excessive_sectors is not None and (sectors := _total(launches, _metric(metrics.SECTORS))) is not None:
        row.excessive_sectors_pct = pct(row.excessive_sectors, sectors) or 0.0
    row.stalls = _top_stalls(having(figures.stall_shares))
    if (advice := of_main_launch(lambda launch: launch.advice)) is not None:
        row.advice = sorted(advice, key=lambda each: (each.speedup_scope != "global", -(each.speedup_pct or 0)))
    samples = sum((counters.samples.get(name, Counter()) for name in by_name(launches)), Counter[Line]())
    hottest = [SourceLine(*line, round(100 * n / samples.total(), 4)) for line, n in samples.most_common(MAX_LINES)]
    row.source_lines = hottest or None


def describe_gaps(counters: Counters) -> list[str]:
    launches, notes = counters.launches, []
    absent, partial = defaultdict(list), defaultdict(list)
    for what, figure, flag in _HOW_TO_COLLECT:
        known = [launch for launch in launches if figure(launch) is not None]
        if not known:
            absent[flag].append(what)
        elif len(known) < len(launches) and what != "NVIDIA's advice":
            partial[len(by_name(known))].append(what)
    if not counters.samples:
        absent["--section SourceCounters --import-sass yes, or --source in `stepsight run`; needs -lineinfo"].append(
            "source lines"
        )
    if absent:
        gaps = "; ".join(f"{', '.join(names)} ({flag})" for flag, names in absent.items())
        notes.append(f"These figures were not collected. To get them, give ncu the flags in brackets: {gaps}.")
    for kernel_count, names in partial.items():
        notes.append(
            f"ncu collected these figures for only some launches, in {kernel_count} of {len(by_name(launches))} "
            f"kernels, so they leave out the other launches: {', '.join(names)}."
        )
    if any(metrics.TENSOR not in each.metrics and metrics.TENSOR_WHILE_ACTIVE in each.metrics for each in launches):
        notes.append(
            "Tensor activity is over the cycles in which an SM was active (pct_of_peak_sustained_active), so it reads "
            f"high for kernels that leave SMs idle. --metrics {metrics.TENSOR} covers all cycles."
        )
    return notes


def _row(name: str, short_name: str, launches: list[Launch], counters: Counters) -> Kernel:
    weighted = by_duration(launches)
    shapes: Counter[tuple[Any, ...]] = Counter()
    for launch, time in weighted:
        shapes[tuple(launch.grid or ()), tuple(launch.block or ())] += round(time)
    grid, block = shapes.most_common(1)[0][0]
    timed = [each.count * each.metrics[metrics.DURATION] for each in launches if metrics.DURATION in each.metrics]
    row = Kernel(
        name=name,
        short_name=short_name,
        count=sum(launch.count for launch in launches),
        ms=ms(sum(timed)) if timed else None,
        tensor_core=None,
        tensor_active_pct=None,
        grid=list(grid) or None,
        block=list(block) or None,
        theoretical_occupancy_pct=None,
    )
    fill_row(row, launches, by_duration, counters)
    return row


def _total(launches: list[Launch], figure: _Figure) -> int | None:
    known = [value * launch.count for launch in launches if (value := figure(launch)) is not None]
    return round(sum(known)) if known else None


def _top_stalls(weighted: Weighted) -> list[Stall] | None:
    known = [(shares, weight) for launch, weight in weighted if weight and (shares := figures.stall_shares(launch))]
    total, means = sum(weight for _, weight in known), defaultdict[str, float](float)
    for shares, weight in known:
        for reason, share in shares.items():
            means[reason] += share * weight / total
    top = sorted(means, key=lambda reason: (-means[reason], reason))[:MAX_STALLS]
    return [Stall(reason, round(means[reason], 4)) for reason in top if means[reason]] if known else None
