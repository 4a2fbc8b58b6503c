"""A summary as the rows of text that the terminal and the page both show."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stepsight.summary import Summary

TENSOR_CORE_WORDS = {True: "yes", False: "no", None: "unknown"}
_TOOLS = {"nsys": "Nsight Systems", "torch": "torch.profiler", "host": "the host's clock"}
_NOT_MEASURED = "n/a"


class Headline(NamedTuple):
    label: str
    value: str
    detail: str


class Table(NamedTuple):
    """The first column is a name, and the others are figures."""

    header: list[str]
    rows: list[list[str]]


def title(summary: Summary) -> str:
    steps = summary.steps
    what = "whole capture" if steps.count is None else f"{steps.count} step{'s' * (steps.count != 1)}"
    if steps.stage:
        what += f" of {steps.stage}"
    if steps.first is not None:
        what += f" from step {steps.first}"
    where = "".join(f", {name}" for name in dict.fromkeys(summary.gpu.devices))
    return f"{what}{where}, recorded by {_TOOLS.get(summary.source.tool, summary.source.tool)}"


def headlines(summary: Summary) -> list[Headline]:
    steps, gpu, tensor, copies = summary.steps, summary.gpu, summary.tensor, summary.copies
    if steps.count is None:
        rows = [Headline("duration", _ms(summary.window_ms), "")]
    else:
        slowdown = "" if steps.slowdown_pct is None else f"{steps.slowdown_pct:+.1f}% on the unprofiled "
        rows = [Headline("step time", _ms(steps.mean_ms), slowdown and slowdown + _ms(steps.baseline_ms))]
    if gpu.kernel_count is None:
        return rows
    unit = _unit(summary)
    launches = f"{_count(summary, gpu.kernel_count)} kernels{unit}, taking {_ms(summary.per_step(gpu.kernel_ms))}"
    unknown = f"of kernel time; {_pct(tensor.unknown_time_pct)} is unknown"
    sampled = "no sampled counters" if tensor.active_pct is None else "of the tensor pipes' peak, from counters"
    exposed = f"{_ms(summary.per_step(copies.exposed_ms))}{unit} of copying with no kernel running"
    return [
        *rows,
        Headline("GPU busy", _pct(gpu.busy_pct), launches),
        Headline("tensor-core time", _pct(tensor.kernel_time_pct), unknown),
        Headline("tensor activity", _pct(tensor.active_pct), sampled),
        Headline("copy overhead", _pct(copies.overhead_pct), exposed),
    ]


def tables(summary: Summary, max_phases: int, max_kernels: int) -> list[Table]:
    per_step, unit = summary.per_step, _unit(summary)
    phases = [
        [name, *(_ms(per_step(total)) for total in (phase.host_ms, phase.gpu_ms, phase.copy_ms))]
        for name, phase in summary.phases.items()
    ]
    directions = {
        "host to device": summary.copies.h2d,
        "device to host": summary.copies.d2h,
        "device to device": summary.copies.d2d,
    }
    copies = [
        [
            name,
            _count(summary, each.count),
            _ms(per_step(each.ms)),
            _size(per_step(each.bytes)),
            _size(per_step(each.pageable_bytes)),
            _NOT_MEASURED if each.gb_per_s is None else f"{each.gb_per_s:.1f} GB/s",
        ]
        for name, each in directions.items()
        if each.count
    ]
    kernels = [
        [k.short_name, _count(summary, k.count), _ms(per_step(k.ms)), TENSOR_CORE_WORDS[k.tensor_core]]
        for k in summary.kernel_rows
    ]
    found = [
        Table([f"phases{unit}", "host", "kernels", "copies"], _first(phases, max_phases)),
        Table([f"copies{unit}", "count", "time", "size", "pageable", "bandwidth"], copies),
        Table([f"kernels{unit}", "count", "time", "tensor cores"], _first(kernels, max_kernels)),
    ]
    return [table for table in found if table.rows]


def _first(rows: list[list[str]], most: int) -> list[list[str]]:
    if len(rows) <= most:
        return rows
    return [*rows[:most], [f"({len(rows) - most} more)"] + [""] * (len(rows[0]) - 1)]


def _unit(summary: Summary) -> str:
    return " per step" if summary.steps.count else ""


def _count(summary: Summary, total: int) -> str:
    return f"{summary.per_step(total):.1f}".removesuffix(".0")


def _ms(value: float | None) -> str:
    return _NOT_MEASURED if value is None else f"{value:.2f} ms"


def _pct(value: float | None) -> str:
    return _NOT_MEASURED if value is None else f"{value:.1f}%"


def _size(value: float | None) -> str:
    if value is None:
        return _NOT_MEASURED
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if value >= size:
            return f"{value / size:.1f} {unit}"
    return f"{value:.0f} B"
