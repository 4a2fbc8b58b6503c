"""A summary's tables, bar charts and page, in no tracker's own form. Values are per step."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from stepsight.report import counters, findings
from stepsight.report.html import render_html
from stepsight.report.view import KINDS, TENSOR_CORE_WORDS, verdict
from stepsight.summary import PAGE_FILE, Summary
from stepsight.summary.formats import OUTSIDE_PHASES, as_shapes, clip, per_unit
from stepsight.summary.headline import breakdown_with_overhead
from stepsight.summary.layers import flatten, fold, longest
from stepsight.summary.ranks import Ranks

MAX_ROWS = 1000
_MOST_BARS = 12
_MAX_LABEL = 80
_RANK_COLUMNS = ("step_ms", "work_ms", "communication_ms", "exposed_communication_ms", "gpu_busy_pct")
_ROOFLINE_COLUMNS = ("tflops", "gb_per_s", "bound", "peak_pct")
_NCU_COLUMNS = (
    "verdict",
    "compute_pct",
    "memory_pct",
    "achieved_occupancy_pct",
    "occupancy_limit",
    "dram_gb_per_s",
    "l1_hit_pct",
    "l2_hit_pct",
    "excessive_sectors_pct",
)


class Table(NamedTuple):
    """Its fields are named as in MLflow's JSON tables."""

    columns: list[str]
    data: list[list[Any]]


class Chart(NamedTuple):
    """A bar chart."""

    title: str
    bars: list[tuple[str, float]]  # Labels, and milliseconds.


def tables(summary: Summary, most: int = MAX_ROWS, *, had_findings: bool = False) -> dict[str, Table]:
    """None is empty. Those of operators, modules and kernels keep their `most` longest rows.

    With `had_findings`, a window that has none says so in one row, which replaces an earlier window's findings.
    """
    found = {}
    if summary.findings or had_findings:
        found["findings"] = _findings(summary)
    if summary.operators:
        found["operators"] = _without_empty_columns(_operators(summary, most))
    if summary.modules:
        found["modules"] = _without_empty_columns(_modules(summary, most))
    if summary.kernel_rows:
        found["kernels"] = _kernels(summary, most)
    if summary.ranks is not None:
        found["ranks"] = _ranks(summary.ranks)
    return found


def charts(summary: Summary) -> dict[str, Chart]:
    """Those that have bars."""

    def chart(title: str, totals: list[tuple[str, float | None]]) -> Chart:
        bars = [(clip(label, _MAX_LABEL), summary.per_step(total) or 0.0) for label, total in totals if total]
        return Chart(f"{title} (ms{per_unit(summary)})", bars[:_MOST_BARS])

    def longest_phases(field: str) -> list[tuple[str, float | None]]:
        totals = [(name, getattr(phase, field)) for name, phase in summary.phases.items()]
        if summary.phase_totals:
            totals.append((OUTSIDE_PHASES, getattr(summary.phase_totals.outside, field)))
        return sorted(totals, key=lambda each: -(each[1] or 0))

    # Bars with one label would be stacked, so those that can repeat are numbered.
    gains = [(f"{at}. {findings.title(each)}", each.lost_ms) for at, each in enumerate(summary.findings or (), 1)]
    parts = [(KINDS[kind], time) for kind, time in breakdown_with_overhead(summary).items()]
    categories = sorted(((name, each.ms) for name, each in summary.categories.items()), key=lambda bar: -bar[1])
    work = [(f"rank {row.rank}", row.work_ms) for row in summary.ranks.rows if row.work_ms] if summary.ranks else []
    work.sort(key=lambda bar: -bar[1])
    found = {
        "gains": chart("What a fix could win back", [*gains]),
        "time": chart("Where the GPU's time goes", [*parts]),
        "categories": chart("Kernel time by category", [*categories]),
        "phases_host": chart("Phases on the CPU, as profiled", longest_phases("host_ms")),
        "phases_gpu": chart("Phases on the GPU", longest_phases("gpu_ms")),
        "ranks": Chart(f"Each rank's own work (ms{per_unit(summary)})", work[:_MOST_BARS]),
    }
    return {name: each for name, each in found.items() if each.bars}


def no_gains(summary: Summary) -> Chart:
    """To replace an earlier window's chart of gains, where this window has none."""
    return Chart(f"What a fix could win back (ms{per_unit(summary)})", [("No gain was found in the latest window", 0)])


def page(summary: Summary, files: list[Path]) -> str:
    """The window's own where it is there: drawing it again would hold the job's GIL."""
    saved = next((file for file in files if file.name == PAGE_FILE and file.exists()), None)
    return render_html(summary, standalone=True) if saved is None else saved.read_text("utf-8")


def _without_empty_columns(table: Table) -> Table:
    kept = [at for at in range(len(table.columns)) if any(row[at] is not None for row in table.data)]
    return Table([table.columns[at] for at in kept], [[row[at] for at in kept] for row in table.data])


def _per(summary: Summary) -> str:
    return f"_per_{summary.unit}" if summary.unit else ""


def _findings(summary: Summary) -> Table:
    data: list[list[Any]] = []
    for each in summary.findings or ():
        gain_ms = summary.per_step(each.lost_ms or None)
        data.append([each.id, findings.title(each), gain_ms, each.lost_pct or None, each.message, each.fix])
    if not data:
        data.append(["none", "No findings in the latest window", None, None, verdict(summary), None])
    return Table(["id", "finding", f"gain_ms{_per(summary)}", "gain_pct", "message", "fix"], data)


def _clock(summary: Summary) -> str | None:
    """Whether operators' and layers' times are the GPU's or the CPU's."""
    return summary.attribution.clock if summary.attribution else None


def _operators(summary: Summary, most: int) -> Table:
    unit = _per(summary)
    totals = {f"{field}{unit}": field for field in ("ms", "count", "flops", "bytes")}
    columns = ["name", "shapes", "dtype", "category", "clock", *totals, *_ROOFLINE_COLUMNS, "longest_kernel"]
    data = []
    for each in summary.operators[:most]:
        row: list[Any] = [each.name, as_shapes(each.shapes), each.dtype, each.category, _clock(summary)]
        row += [summary.per_step(getattr(each, field)) for field in totals.values()]
        row += [getattr(each, field) for field in _ROOFLINE_COLUMNS]
        data.append([*row, next(iter(each.kernels), None)])
    return Table(columns, data)


def _modules(summary: Summary, most: int) -> Table:
    """In the model's order, with repeated blocks folded."""
    unit = _per(summary)
    totals = {f"{field}{unit}": field for field in ("ms", "forward_ms", "backward_ms", "flops")}
    data = []
    for layer in longest(list(flatten(fold(summary.modules))), most).values():
        row: list[Any] = [layer.name or layer.type, layer.type, layer.count, layer.depth, _clock(summary)]
        data.append(row + [summary.per_step(getattr(layer, field)) for field in totals.values()])
    return Table(["name", "type", "count", "depth", "clock", *totals], data)


def _kernels(summary: Summary, most: int) -> Table:
    unit = _per(summary)
    columns = ["kernel", f"ms{unit}", f"count{unit}", "tensor_core", "tensor_active_pct", "occupancy_pct"]
    if summary.ncu is not None:
        columns += [*_NCU_COLUMNS, "stalls", "advice"]
    data = []
    for kernel in summary.kernel_rows[:most]:
        row: list[Any] = [kernel.short_name, summary.per_step(kernel.ms), summary.per_step(kernel.count)]
        row += [TENSOR_CORE_WORDS[kernel.tensor_core], kernel.tensor_active_pct, kernel.theoretical_occupancy_pct]
        if summary.ncu is not None:
            advice = "; ".join(map(counters.advice_title, kernel.advice or ())) or None
            row += [*(getattr(kernel, column) for column in _NCU_COLUMNS), counters.stalls(kernel), advice]
        data.append([*row, kernel.name])
    return Table([*columns, "name"], data)


def _ranks(ranks: Ranks) -> Table:
    data: list[list[Any]] = []
    for row in ranks.rows:
        status = "straggler" if row.rank == ranks.straggler else ""
        data.append([row.rank, *(getattr(row, name) for name in _RANK_COLUMNS), status])
    data += [[rank, *[None] * len(_RANK_COLUMNS), "missing"] for rank in ranks.missing]
    return Table(["rank", *_RANK_COLUMNS, "status"], sorted(data, key=lambda row: row[0]))
