"""A summary as the rows of text that the terminal and the page both show."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from stepsight.markers import SERVING
from stepsight.report import counters, findings, serving
from stepsight.report.formats import NOT_MEASURED, as_count, as_ms, as_pct, as_size, per_unit

if TYPE_CHECKING:
    from stepsight.summary import Summary

TENSOR_CORE_WORDS = {True: "yes", False: "no", None: "unknown"}
_TOOLS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute", "torch": "torch.profiler", "host": "the host's clock"}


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
    step = "call" if steps.stage == SERVING else "step"
    what = "whole capture" if steps.count is None else f"{steps.count} {step}{'s' * (steps.count != 1)}"
    tool = _TOOLS.get(summary.source.tool, summary.source.tool)
    if summary.source.tool != "ncu":
        tool += " and Nsight Compute" * (summary.ncu is not None)
    elif steps.count is None:
        what = f"{summary.gpu.kernel_count} launch{'es' * (summary.gpu.kernel_count != 1)}"
    if steps.stage and step == "step":
        what += f" of {steps.stage}"
    if steps.first is not None:
        what += f" from {step} {steps.first}"
    if summary.serving and summary.serving.pid:
        what += f" of process {summary.serving.pid}"
    where = "".join(f", {name}" for name in dict.fromkeys(summary.gpu.devices))
    return f"{what}{where}, recorded by {tool}"


def verdict(summary: Summary) -> str:
    """One sentence of plain text: what to change first and what it could win, or that nothing needs changing."""
    return findings.judge(summary).text


def headlines(summary: Summary) -> list[Headline]:
    steps, gpu, tensor, copies = summary.steps, summary.gpu, summary.tensor, summary.copies
    if summary.window_ms is None:
        rows = []
    elif summary.serving:
        rows = [Headline(*row) for row in serving.headlines(summary.serving)]
    elif steps.count is None:
        rows = [Headline("duration", as_ms(summary.window_ms), "")]
    else:
        slowdown = "" if steps.slowdown_pct is None else f"{steps.slowdown_pct:+.1f}% on the unprofiled "
        rows = [Headline("step time", as_ms(steps.mean_ms), slowdown and slowdown + as_ms(steps.baseline_ms))]
    if gpu.kernel_count is None:
        return rows
    unit = per_unit(summary)
    launches, time = f"{as_count(summary, gpu.kernel_count)} kernels{unit}", as_ms(summary.per_step(gpu.kernel_ms))
    unknown = f"of kernel time; {as_pct(tensor.unknown_time_pct)} is unknown"
    sampled = "no counters" if tensor.active_pct is None else "of the tensor pipes' peak, from counters"
    exposed = f"{as_ms(summary.per_step(copies.exposed_ms))}{unit} of copying with no kernel running"
    tensor_rows = [
        Headline("tensor-core time", as_pct(tensor.kernel_time_pct), unknown),
        Headline("tensor activity", as_pct(tensor.active_pct), sampled),
    ]
    if summary.window_ms is None:
        return [Headline("kernel time", time, f"in {launches}, each run alone"), *tensor_rows]
    rows += [
        Headline("GPU busy", as_pct(gpu.busy_pct), f"{launches}, taking {time}"),
        *tensor_rows,
        Headline("copy overhead", as_pct(copies.overhead_pct), exposed),
    ]
    if ncu := summary.ncu:
        detail = f"of kernel time, from {ncu.launch_count} launches"
        if ncu.tensor_ms is not None:
            detail += f"; tensor pipes busy {as_ms(summary.per_step(ncu.tensor_ms))}{unit}"
        rows.append(Headline("measured by ncu", as_pct(ncu.coverage_pct), detail))
    return rows


def tables(summary: Summary, max_phases: int, max_kernels: int) -> list[Table]:
    per_step, unit = summary.per_step, per_unit(summary)
    served = summary.serving
    phases = [
        [name, *(as_ms(time if served else per_step(time)) for time in (phase.host_ms, phase.gpu_ms, phase.copy_ms))]
        for name, phase in (served or summary).phases.items()
    ]
    directions = {
        "host to device": summary.copies.h2d,
        "device to host": summary.copies.d2h,
        "device to device": summary.copies.d2d,
    }
    copies = [
        [
            name,
            as_count(summary, each.count),
            as_ms(per_step(each.ms)),
            as_size(per_step(each.bytes)),
            as_size(per_step(each.pageable_bytes)),
            NOT_MEASURED if each.gb_per_s is None else f"{each.gb_per_s:.1f} GB/s",
        ]
        for name, each in directions.items()
        if each.count
    ]
    kernels = [
        [k.short_name, as_count(summary, k.count), as_ms(per_step(k.ms)), TENSOR_CORE_WORDS[k.tensor_core]]
        for k in summary.kernel_rows
    ]
    found = [
        Table(serving.HANDLER_COLUMNS, _first(serving.handler_rows(served) if served else [], max_phases)),
        Table(
            ["phases per call" if served else f"phases{unit}", "host", "kernels", "copies"], _first(phases, max_phases)
        ),
        Table([f"copies{unit}", "count", "time", "size", "pageable", "bandwidth"], copies),
        Table([f"kernels{unit}", "count", "time", "tensor cores"], _first(kernels, max_kernels)),
        Table(counters.COLUMNS, _first(counters.rows(summary), max_kernels)),
        Table(
            ["NVIDIA's advice", "rule", "est. speedup"], counters.best_advice(summary, min(max_kernels // 2 + 1, 10))
        ),
    ]
    return [table for table in found if table.rows]


def _first(rows: list[list[str]], most: int) -> list[list[str]]:
    if len(rows) <= most:
        return rows
    return [*rows[:most], [f"({len(rows) - most} more)"] + [""] * (len(rows[0]) - 1)]
