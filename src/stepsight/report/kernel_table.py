"""The page's table of kernels."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.report import counters
from stepsight.report.tables import Cell, left_out, measured_columns
from stepsight.report.view import TENSOR_CORE_WORDS
from stepsight.summary import Summary
from stepsight.summary.figures import Kernel
from stepsight.summary.formats import as_count, as_ms, as_pct, as_time
from stepsight.summary.timeline import TENSOR_CORE_KINDS


class Row(NamedTuple):
    kernel: Kernel
    kind: str
    bar_pct: float
    cells: dict[str, Cell]
    counters_place: str  # Where the page shows what ncu measured. Empty if it didn't.


class KernelTable(NamedTuple):
    columns: list[str]  # Those in which something was measured.
    rows: list[Row]
    left_out: str


def kernel_table(summary: Summary, most: int) -> KernelTable:
    every = summary.kernel_rows
    total, longest = sum(each.ms or 0 for each in every), max((each.ms or 0 for each in every), default=0) or 1
    labels = summary.timeline.labels if summary.timeline else []
    exchanges = {label.name for label in labels if label.kind == "communication"}  # To match the timeline's colours.
    places = {each.name: f"counters-{index}" for index, each in enumerate(counters.measured(summary))}
    rows = []
    for each in every[:most]:
        kind = "communication" if each.short_name in exchanges else TENSOR_CORE_KINDS[each.tensor_core]
        bar_pct, cells = 100 * (each.ms or 0) / longest, _cells(summary, each, total)
        rows.append(Row(each, kind, bar_pct, cells, counters_place=places.get(each.name, "")))
    rest = left_out("kernels", [each.ms or 0 for each in every[most:]], total, "kernel time")
    return KernelTable(measured_columns([row.cells for row in rows]), rows, rest)


def _cells(summary: Summary, kernel: Kernel, total: float) -> dict[str, Cell]:
    share = None if kernel.ms is None or not total else 100 * kernel.ms / total
    each = None if kernel.ms is None or not kernel.count else kernel.ms / kernel.count
    return {
        "time": Cell(as_ms(summary.per_step(kernel.ms)), kernel.ms),
        "share": Cell(as_pct(share), share),
        "launches": Cell(as_count(summary, kernel.count), kernel.count),
        "per launch": Cell(as_time(each), each),
        "tensor cores": Cell(TENSOR_CORE_WORDS[kernel.tensor_core], [False, None, True].index(kernel.tensor_core)),
        "tensor activity": Cell(as_pct(kernel.tensor_active_pct), kernel.tensor_active_pct),
        "max. occupancy": Cell(as_pct(kernel.theoretical_occupancy_pct), kernel.theoretical_occupancy_pct),
    }
