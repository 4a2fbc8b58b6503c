"""A comparison as the words and rows that the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stepsight.report.compare_units import FLOPS, SIZES, TIMES, from_to, unit_for
from stepsight.report.findings import manual_section
from stepsight.summary.comparison import Change, Comparison, Figure, FindingChange, Side
from stepsight.summary.formats import OUTSIDE_PHASES, as_number, as_pct, as_rate, plural

_BASES = {
    "step": "the profiled step",
    "unprofiled_step": "the unprofiled step",
    "latency": "profiled median latency",
    "unprofiled_latency": "unprofiled median latency",
    "duration": "the capture's duration",
    "kernel_time": "kernel time",
}
LABELS = {
    "throughput.samples_per_s": "samples/s",
    "throughput.tokens_per_s": "tokens/s",
    "compute.mfu_pct": "MFU",
    "memory.peak_bytes": "peak memory",
    "compute.flops": "FLOPs",
    "serving.latency.p95_ms": "p95 latency",
    "serving.first_chunk.p50_ms": "first chunk",
    "serving.calls_per_s": "requests/s",
    "serving.concurrency": "concurrency",
    "unprofiled.gpu_busy_pct": "GPU busy, unprofiled",
    "unprofiled.tensor_active_pct": "tensor activity, of cycles, unprofiled",
    "unprofiled.copy_overhead_pct": "copy overhead, unprofiled",
    "gpu.busy_pct": "GPU busy",
    "tensor.kernel_time_pct": "tensor-core time, of kernel time",
    "tensor.active_pct": "tensor activity, of cycles",
    "copies.overhead_pct": "copy overhead",
    "gpu.kernel_ms": "kernel time",
    "gpu.kernel_count": "kernel launches",
    "gpu.graph_ms": "opaque graphs",
    "copies.exposed_ms": "exposed copy time",
    "copies.h2d.bytes": "copied to the GPU",
    "copies.h2d.pageable_bytes": "copied from pageable memory",
    "copies.d2h.bytes": "copied from the GPU",
    "breakdown.tensor_ms": "tensor-core kernels",
    "breakdown.unknown_ms": "kernels of unknown kind",
    "breakdown.other_ms": "other kernels",
    "breakdown.communication_ms": "communication",
    "breakdown.copy_ms": "copies",
    "breakdown.idle_ms": "idle",
    "breakdown.profiler_ms": "profiler overhead, on top",
}
# A profiled figure is shown only where its unprofiled one is missing.
_UNPROFILED_OF = {
    "gpu.busy_pct": "unprofiled.gpu_busy_pct",
    "tensor.active_pct": "unprofiled.tensor_active_pct",
    "copies.overhead_pct": "unprofiled.copy_overhead_pct",
}
_LEADING = ("throughput.samples_per_s", "throughput.tokens_per_s", "compute.mfu_pct", "memory.peak_bytes")
JUDGED_HEADER = ["before", "after", "change", "noise", ""]
_GATES = {True: ("passed", "good"), False: ("failed", "bad"), None: ("not judged", "warn")}
_TONES = {"slower": "bad", "faster": "good", "new": "bad", "fixed": "good", "remaining": "warn", "unclear": ""}


class Row(NamedTuple):
    """One line of a comparison's table, as text."""

    name: str
    cells: list[str]
    size: float  # How much it changed, on a scale of its table's own. 0 for noise.
    tone: str = ""
    detail: str = ""
    unclear: bool = False  # Within noise, but too large to leave out.
    section: str = ""  # A finding's, in the manual.


class Table(NamedTuple):
    """A comparison's table. Rows that changed are shown, and the others are folded away."""

    title: str
    header: list[str]
    rows: list[Row]
    quiet: str  # What is said of the rows that aren't notable.

    @property
    def notable(self) -> list[Row]:
        return sorted((row for row in self.rows if row.size or row.unclear), key=lambda row: -row.size)

    @property
    def others(self) -> list[Row]:
        return [row for row in self.rows if not (row.size or row.unclear)]


def verdict(comparison: Comparison) -> tuple[str, str]:
    """A sentence and its tone."""
    change = comparison.headline
    if change is None or comparison.basis is None:
        return "No verdict: these two have no overall time in common.", "warn"
    word = "No clear change" if change.verdict == "same" else change.verdict.capitalize()
    noise = as_pct(100 * change.noise_ms / change.before_ms if change.before_ms else None)
    figures = f"{change.change_pct:+.1f}%; noise {noise if change.spread_known else 'unknown'}"
    moved = f"went from {from_to(change.before_ms, change.after_ms)}"
    return f"{word}: {_BASES[comparison.basis]} {moved} ({figures}).", _TONES.get(change.verdict, "")


def lead(comparison: Comparison) -> list[str]:
    """Throughput, MFU and peak memory, where both sides have them."""
    rows = map(_figure, filter(_is_in_lead, comparison.figures))
    return [f"{row.name} {row.cells[0]} to {row.cells[1]}" for row in rows]


def _is_in_lead(row: Figure) -> bool:
    return row.name in _LEADING and row.before is not None and row.after is not None


def gate(comparison: Comparison) -> tuple[str, str] | None:
    if comparison.gate is None:
        return None
    word, tone = _GATES[comparison.gate.passed]
    return f"Gate {word}: {comparison.gate.message}", tone


def describe(side: Side) -> str:
    what = "whole capture" if side.count is None else f"{side.count} {plural(side.unit, side.count)}"
    return ", ".join([what, side.tool, *dict.fromkeys(side.devices)])


def per(comparison: Comparison) -> str:
    return "" if comparison.unit == "capture" else f" per {comparison.unit}"


def findings(comparison: Comparison) -> Table:
    rows = [_finding(row) for row in comparison.findings or []]
    gains = "" if comparison.unit == "launch" else per(comparison)
    return Table(f"findings, time to win{gains}", ["before", "after", "", "", ""], rows, "")


def figures(comparison: Comparison, *, with_lead: bool = True) -> Table:
    totals = "" if comparison.unit == "launch" else per(comparison)
    names = {row.name for row in comparison.figures}
    shown = [row for row in comparison.figures if _UNPROFILED_OF.get(row.name) not in names]
    rows = [_figure(row) for row in shown if (row.before or row.after) and (with_lead or not _is_in_lead(row))]
    return Table(f"figures{totals}", ["before", "after", "change", "", ""], rows, "about the same")


def breakdown(comparison: Comparison) -> Table:
    least = sum(row.before or 0 for row in comparison.breakdown) / 100
    rows = []
    for row in comparison.breakdown:
        if row.before or row.after:
            moved = abs((row.after or 0) - (row.before or 0))
            rows.append(_figure(row)._replace(size=moved if moved > least else 0))
    return Table(f"the GPU's time{per(comparison)}", ["before", "after", "change", "", ""], rows, "about the same")


def phases(comparison: Comparison) -> Table:
    rows = [
        judged_row(comparison, f"{row.name} ({where})", change, row.status)
        for row in comparison.phases
        for where, change in (("CPU", row.host), ("kernels", row.gpu), ("copies", row.copy))
        if change and (change.before_ms or change.after_ms)
    ]
    if comparison.outside_phases:
        rows.append(judged_row(comparison, f"{OUTSIDE_PHASES} (CPU)", comparison.outside_phases, "both"))
    return Table(f"phases{per(comparison)}", JUDGED_HEADER, rows, "within noise")


def kernels(comparison: Comparison) -> Table:
    rows = []
    for row in comparison.kernels:
        counts = dict.fromkeys(as_number(count) for count in (row.before_count, row.after_count))
        judged = judged_row(comparison, row.short_name, row.time, row.status)
        if comparison.unit == "launch" and row.status != "both":
            judged = judged._replace(size=0, tone="")
        rows.append(judged._replace(detail=f"{row.name}\nLaunches: {' to '.join(counts)}"))
    quiet = "within noise, or on one side only" if comparison.unit == "launch" else "within noise, or tiny"
    return Table(f"kernels{per(comparison)}", JUDGED_HEADER, rows, quiet)


def judged_row(comparison: Comparison, name: str, change: Change, status: str) -> Row:
    real, whole = change.verdict != "same", comparison.headline
    large = whole is not None and abs(change.change_ms) > max(whole.before_ms * 0.02, change.before_ms * 0.25)
    show = unit_for(TIMES, change.before_ms, change.after_ms).show
    if status != "both":
        word = status
    elif real:
        word = change.verdict
    else:
        word = "unclear" if large else ""
    cells = [
        "-" if status == "new" else show(change.before_ms),
        "-" if status == "gone" else show(change.after_ms),
        _signed(change.change_ms, show),
        show(change.noise_ms) if change.spread_known else "unknown",
        word,
    ]
    size = abs(change.change_ms) if real else 0
    return Row(name, cells, size=size, tone=_TONES.get(change.verdict, ""), unclear=large and not real)


def _figure(row: Figure) -> Row:
    share, show = row.name.endswith("_pct"), _formatter(row)
    if row.before is None or row.after is None:
        return Row(LABELS[row.name], [show(row.before), show(row.after), "", "", ""], size=0)
    moved = row.after - row.before
    size = abs(moved) / (100 if share else max(abs(row.before), abs(row.after)) or 1)
    if "bytes" in row.name and abs(moved) < 1024:  # A scalar or two.
        size = 0
    change = _signed(moved, show).replace("%", " pt")
    return Row(LABELS[row.name], [show(row.before), show(row.after), change, "", ""], size=size if size >= 0.02 else 0)


def _finding(row: FindingChange) -> Row:
    show = unit_for(TIMES, row.before_ms, row.after_ms).show
    gains = ["-" if gain is None else show(gain) for gain in (row.before_ms, row.after_ms)]
    return Row(
        row.title or row.id,
        [*gains, row.status, "", ""],
        size=1,
        tone=_TONES[row.status],
        detail="" if row.status == "fixed" else row.fix,
        section=manual_section(row.id),
    )


def _formatter(row: Figure) -> Callable[[float | None], str]:
    if row.name.endswith("_pct"):
        return as_pct
    if row.name.startswith("throughput."):
        return as_rate
    for ending, units in (("_ms", TIMES), ("flops", FLOPS), ("bytes", SIZES)):
        if row.name.endswith(ending):
            return unit_for(units, row.before, row.after).show
    return as_number


def _signed(value: float, show: Callable[[float], str]) -> str:
    size = show(abs(value))
    return size if size == show(0) else f"{'+' if value > 0 else '-'}{size}"
