"""The lines that open a summary, in the terminal and on the page."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.markers import SERVING
from stepsight.report import findings
from stepsight.summary import Summary
from stepsight.summary.figures import Percentiles, Serving
from stepsight.summary.formats import as_count, as_ms, as_pct, as_size, per_unit, plural

TENSOR_CORE_WORDS = {True: "yes", False: "no", None: "unknown"}
KINDS = {
    "tensor": "tensor-core kernels",
    "unknown": "unknown kernels",
    "other": "other kernels",
    "communication": "communication",
    "copy": "copies",
    "idle": "idle",
}
_TOOLS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute", "torch": "torch.profiler", "host": "the host's clock"}


class Headline(NamedTuple):
    """One of the main figures, such as the step time."""

    label: str
    value: str
    detail: str


class Part(NamedTuple):
    """One kind of work's share of the GPU's time."""

    kind: str
    name: str
    time: str
    pct: float


def title(summary: Summary) -> str:
    steps = summary.steps
    step = "call" if steps.stage == SERVING else "step"
    what = "whole capture" if steps.count is None else f"{steps.count} {plural(step, steps.count)}"
    tool = _TOOLS.get(summary.source.tool, summary.source.tool)
    if summary.source.tool != "ncu" and summary.ncu is not None:
        tool += " and Nsight Compute"
    if summary.source.tool == "ncu" and steps.count is None:
        what = f"{summary.gpu.kernel_count} {plural('launch', summary.gpu.kernel_count)}"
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
        rows = _serving_headlines(summary.serving)
    elif steps.count is None:
        rows = [Headline("duration", as_ms(summary.window_ms), "")]
    elif steps.slowdown_pct is None:
        rows = [Headline("step time", as_ms(steps.mean_ms), "")]
    else:
        overhead = f"{steps.slowdown_pct:+.1f}% on the unprofiled {as_ms(steps.baseline_ms)}"
        rows = [Headline("step time", as_ms(steps.mean_ms), overhead)]
    if gpu.kernel_count is None:
        return rows
    unit = per_unit(summary)
    launches, time = f"{as_count(summary, gpu.kernel_count)} kernels{unit}", as_ms(summary.per_step(gpu.kernel_ms))
    unknown = "of kernel time"
    if tensor.unknown_time_pct is not None:
        unknown += f"; {as_pct(tensor.unknown_time_pct)} is unknown"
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
        detail = f"of kernel time, in {ncu.launch_count} launches"
        if ncu.tensor_ms is not None:
            detail += f"; tensor pipes busy {as_ms(summary.per_step(ncu.tensor_ms))}{unit}"
        rows.append(Headline("measured by ncu", as_pct(ncu.coverage_pct), detail))
    return rows


def _serving_headlines(serving: Serving) -> list[Headline]:
    unprofiled = "" if serving.unprofiled_p50_ms is None else f"; unprofiled {as_ms(serving.unprofiled_p50_ms)}"
    rows = [Headline("latency", as_ms(serving.latency.p50_ms), _tail(serving.latency) + unprofiled)]
    if serving.first_chunk.p50_ms is not None:
        rows.append(Headline("first chunk", as_ms(serving.first_chunk.p50_ms), _tail(serving.first_chunk)))
    rows.append(
        Headline("calls a second", f"{serving.calls_per_s:.1f}", f"with {serving.concurrency:.1f} open at a time")
    )
    if serving.gpu_ms_per_call is not None:
        copied = f"{as_size(serving.h2d_bytes_per_call)} copied in and {as_size(serving.d2h_bytes_per_call)} out"
        rows.append(Headline("GPU time a call", as_ms(serving.gpu_ms_per_call), copied))
    return rows


def _tail(times: Percentiles) -> str:
    return f"median; p95 {as_ms(times.p95_ms)}, p99 {as_ms(times.p99_ms)}"


def parts(summary: Summary) -> list[Part]:
    """Where the GPU's time goes. Kinds that took none are left out."""
    times = {kind: getattr(summary.breakdown, f"{kind}_ms", 0) for kind in KINDS}
    return [
        Part(kind, KINDS[kind], as_ms(summary.per_step(time)), 100 * time / sum(times.values()))
        for kind, time in times.items()
        if time > 0
    ]
