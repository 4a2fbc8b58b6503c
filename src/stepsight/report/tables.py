"""The tables that the terminal and the page both show. Each takes the most rows that it may have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stepsight.report import counters, memory, view
from stepsight.report.view import TENSOR_CORE_WORDS
from stepsight.summary import Summary
from stepsight.summary.formats import DIRECTIONS, NOT_MEASURED, as_count, as_ms, as_pct, as_size, per_unit


class Table(NamedTuple):
    """The first column is a name, and the others are figures."""

    header: list[str]
    rows: list[list[str]]
    more: int = 0  # Rows that were left out.
    footer: Sequence[list[str]] = ()  # Rows that sum up the others, and are never folded away.
    bars: Sequence[Sequence[tuple[str, float]]] = ()  # For each row's first figures: a colour, and a percentage.


class Cell(NamedTuple):
    """A figure in one of the page's sortable tables."""

    text: str
    order: float | None  # What it sorts by. None if it was not measured.


def measured_columns(rows: list[dict[str, Cell]]) -> list[str]:
    return [name for name in (rows[0] if rows else ()) if any(row[name].order is not None for row in rows)]


def left_out(what: str, times: list[float], total: float, clock: str) -> str:
    """The sentence under a sortable table that is cut. `times` are those of its missing rows."""
    if not times:
        return ""
    share = f", with {as_pct(100 * sum(times) / total)} of {clock}," if total else ""
    return f"{len(times):,} shorter {what}{share} are left out. summary.json lists them all."


def copies(summary: Summary) -> Table:
    rows = [
        [
            name,
            as_count(summary, each.count),
            as_ms(summary.per_step(each.ms)),
            as_size(summary.per_step(each.bytes)),
            as_size(summary.per_step(each.pageable_bytes)),
            NOT_MEASURED if each.gb_per_s is None else f"{each.gb_per_s:.1f} GB/s",
        ]
        for direction, name in DIRECTIONS.items()
        if (each := getattr(summary.copies, direction)).count
    ]
    return Table([f"copies{per_unit(summary)}", "count", "time", "size", "pageable", "bandwidth"], rows)


def categories(summary: Summary) -> Table:
    parts = view.categories(summary)
    return Table(
        header=["category", f"time{per_unit(summary)}", "share"],
        rows=[[part.name, part.time, as_pct(part.pct)] for part in parts],
        bars=[[(f"in-{part.kind}", 100 * part.pct / parts[0].pct)] for part in parts],
    )


def memory_use(summary: Summary) -> Table:
    """What the memory holds, and below that how full the GPU is."""
    held, capacity = summary.memory, summary.memory.capacity_bytes
    parts = [(name, size, "other") for name, size in memory.parts(held).items()]
    totals = [
        ("peak allocated", held.peak_bytes, "other"),
        ("reserved", held.reserved_bytes, "unknown"),
        ("headroom", held.headroom_bytes, "tensor"),
    ]
    known = [(name, size, kind) for name, size, kind in parts + totals if size is not None]
    longest = max((size for _, size, _ in known), default=0) or 1
    rows = [[name, as_size(size), as_pct(100 * size / capacity if capacity else None)] for name, size, _ in known]
    bars = [[(kind, 100 * size / longest)] for _, size, kind in known]
    return Table(["use", "size", "of the GPU"], rows, bars=bars)


def kernels(summary: Summary, most: int) -> Table:
    rows = [
        [k.short_name, as_count(summary, k.count), as_ms(summary.per_step(k.ms)), TENSOR_CORE_WORDS[k.tensor_core]]
        for k in summary.kernel_rows[:most]
    ]
    header = [f"kernels{per_unit(summary)}", "count", "time", "tensor cores"]
    return Table(header, rows, len(summary.kernel_rows) - len(rows))


def handlers(summary: Summary, most: int) -> Table:
    """One handler would only repeat the headlines."""
    rows = []
    if summary.serving and len(summary.serving.handlers) > 1:
        for name, each in summary.serving.handlers.items():
            times = (each.latency.p50_ms, each.latency.p95_ms, each.first_chunk.p50_ms)
            rows.append([name, str(each.calls), str(each.failed), str(each.cancelled), *map(as_ms, times)])
    return _first(["handlers", "calls", "failed", "cancelled", "p50", "p95", "first chunk"], rows, most)


def measured(summary: Summary, most: int) -> Table:
    rows = []
    for kernel in counters.measured(summary):
        shares = (kernel.compute_pct, kernel.memory_pct, kernel.tensor_active_pct, kernel.achieved_occupancy_pct)
        cells = [(kernel.verdict or NOT_MEASURED).removesuffix("-bound"), *map(as_pct, shares)]
        if set(cells) != {NOT_MEASURED}:
            rows.append([kernel.short_name, *cells])
    return _first(["measured by ncu", "bound by", "compute", "memory", "tensor", "occupancy"], rows, most)


def advice(summary: Summary, most: int) -> Table:
    """The kernels with the most time to win by NVIDIA's estimate. A local estimate isn't one of the kernel's time."""
    first = [(kernel, kernel.advice[0]) for kernel in summary.kernel_rows if kernel.advice]
    timed = [(kernel, each) for kernel, each in first if each.speedup_scope == "global" and each.speedup_pct]
    timed.sort(key=lambda pair: -(pair[0].ms or 0) * (pair[1].speedup_pct or 0))
    rows = [[kernel.short_name, counters.rule_name(each), as_pct(each.speedup_pct)] for kernel, each in timed[:most]]
    return Table(["NVIDIA's advice, by kernel", "rule", "est. speedup"], rows)


def _first(header: list[str], rows: list[list[str]], most: int) -> Table:
    return Table(header, rows[:most], len(rows[most:]))


def bars_of(times: list[list[float | None]], kinds: list[str]) -> list[list[tuple[str, float]]]:
    """All on one scale."""
    longest = max((time or 0 for row in times for time in row[: len(kinds)]), default=0) or 1
    return [
        [(kind, 100 * max(time or 0, 0) / longest) for kind, time in zip(kinds, row, strict=False)] for row in times
    ]
