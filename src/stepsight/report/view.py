"""The lines that open a summary, in the terminal and on the page."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.markers import SERVING
from stepsight.report import findings, memory
from stepsight.summary import Summary
from stepsight.summary.figures import Percentiles, Serving
from stepsight.summary.formats import (
    as_count,
    as_flops,
    as_ms,
    as_number,
    as_pct,
    as_rate,
    as_size,
    headline_span,
    per_unit,
    plural,
)
from stepsight.summary.headline import headline_figures, job_breakdown, profiler_overhead_ms, unprofiled_latency_ms
from stepsight.summary.unprofiled import ACTIVITY_OF_KERNELS

_NOTABLE_SHARE = 0.005  # Of the window. From here on, it shows among the parts of a step.
TENSOR_CORE_WORDS = {True: "yes", False: "no", None: "unknown"}
KINDS = {
    "tensor": "tensor-core kernels",
    "unknown": "unknown kernels",
    "other": "other kernels",
    "communication": "communication",
    "copy": "copies",
    "idle": "idle",
    "profiler": "profiler overhead",
}
_TOOLS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute", "torch": "torch.profiler", "host": "the CPU's clock"}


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
    whole_pct: int  # Rounded so that the parts add up to 100.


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
    """The main figures. Each one's detail says what it is a share of."""
    groups = (_time_headlines, _throughput_headlines, _mfu_headlines, _gpu_headlines, _memory_headlines)
    return [row for group in groups for row in group(summary)]


def _time_headlines(summary: Summary) -> list[Headline]:
    if summary.window_ms is None:
        return []
    if summary.serving:
        return _serving_headlines(summary.serving)
    if summary.steps.count is None:
        return [Headline("duration", as_ms(summary.window_ms), "")]
    return [Headline("step time", as_ms(headline_figures(summary).step_ms), _step_detail(summary))]


def _throughput_headlines(summary: Summary) -> list[Headline]:
    rates = summary.throughput
    over = f"over {headline_span(summary)}{' of one rank' if summary.ranks else ''}"
    if rates.tokens_per_s is not None:
        samples = "" if rates.samples_per_s is None else f" and {as_rate(rates.samples_per_s)} samples/s,"
        return [Headline("throughput", as_rate(rates.tokens_per_s), f"tokens/s{samples} {over}")]
    if rates.samples_per_s is not None:
        batch = "" if rates.samples_per_step is None else f"; {as_number(rates.samples_per_step)} per step"
        return [Headline("throughput", as_rate(rates.samples_per_s), f"samples/s {over}{batch}")]
    return []


def _mfu_headlines(summary: Summary) -> list[Headline]:
    """The FLOPs alone, where the MFU is not known."""
    compute = summary.compute
    if compute.mfu_pct is not None:
        peak = f"the GPU's 16-bit peak of {as_rate(compute.peak_tflops)} TFLOP/s"
        return [Headline("MFU", as_pct(compute.mfu_pct), f"of {peak}, over {headline_span(summary)}")]
    if compute.flops:
        detail = f"{per_unit(summary)} in matrix products, convolutions and attention".lstrip()
        return [Headline("arithmetic", as_flops(summary.per_step(compute.flops)), detail)]
    return []


def _memory_headlines(summary: Summary) -> list[Headline]:
    if summary.memory.peak_bytes is None:
        return []
    return [Headline("peak memory", as_size(summary.memory.peak_bytes), memory.peak_detail(summary.memory))]


def _gpu_headlines(summary: Summary) -> list[Headline]:
    gpu, tensor, copies = summary.gpu, summary.tensor, summary.copies
    main, span = headline_figures(summary), headline_span(summary)
    if gpu.kernel_count is None:
        return []
    unit = per_unit(summary)
    launches, time = f"{as_count(summary, gpu.kernel_count)} kernels{unit}", as_ms(summary.per_step(gpu.kernel_ms))
    unknown = "of kernel time is in kernels that use tensor cores"
    if tensor.unknown_time_pct:
        unknown += f"; {as_pct(tensor.unknown_time_pct)} is unknown"
    exposed = f"{as_ms(summary.per_step(copies.exposed_ms))}{unit} with no kernel running"
    summed = f" on {len(gpu.devices)} GPUs" if len(gpu.devices) > 1 else ""
    tensor_rows = [Headline("tensor-core time", as_pct(tensor.kernel_time_pct), unknown)]
    if main.tensor_active_pct is not None:
        tensor_rows.append(Headline("tensor activity", as_pct(main.tensor_active_pct), _activity_detail(summary)))
    if summary.window_ms is None:
        return [Headline("kernel time", time, f"in {launches}, each run alone"), *tensor_rows]
    copies_within_gpu = (copies.d2d.ms or 0) > _NOTABLE_SHARE * summary.window_ms
    internal = "; GPU-to-GPU copies don't count" if copies_within_gpu else ""
    rows = [
        Headline("GPU busy", as_pct(main.gpu_busy_pct), f"of {span}; {launches}, taking {time}{summed}"),
        *tensor_rows,
        Headline("copy overhead", as_pct(main.copy_overhead_pct), f"of {span}; {exposed}{summed}{internal}"),
    ]
    if ncu := summary.ncu:
        detail = f"of kernel time, in {ncu.launch_count} launches"
        if ncu.tensor_ms is not None:
            detail += f"; tensor cores active {as_ms(summary.per_step(ncu.tensor_ms))}{unit}"
        rows.append(Headline("measured by ncu", as_pct(ncu.coverage_pct), detail))
    return rows


def _step_detail(summary: Summary) -> str:
    step_ms, profiled_ms = summary.unprofiled.step_ms, summary.steps.mean_ms
    if step_ms is None or profiled_ms is None:
        return "profiled, so it includes profiler overhead"
    if profiled_ms < step_ms:
        return f"unprofiled; the profiled steps were faster, at {as_ms(profiled_ms)}"
    return f"unprofiled; {as_ms(profiled_ms)} with profiler overhead of {as_pct(100 * (profiled_ms / step_ms - 1))}"


def _activity_detail(summary: Summary) -> str:
    over_kernels = summary.window_ms is None or ACTIVITY_OF_KERNELS in summary.notes
    span = "the kernels that ncu measured" if over_kernels else headline_span(summary)
    return f"of all cycles in {span} use the tensor cores"


def _serving_headlines(serving: Serving) -> list[Headline]:
    rows, tail = [], _tail(serving.latency)
    if unprofiled_ms := unprofiled_latency_ms(serving):
        rows.append(Headline("latency", as_ms(unprofiled_ms), "unprofiled median, before the window"))
    elif serving.unprofiled_p50_ms is not None:
        tail += f"; {as_ms(serving.unprofiled_p50_ms)} before the window"
    rows.append(Headline("profiled latency", as_ms(serving.latency.p50_ms), tail))
    if serving.first_chunk.p50_ms is not None:
        rows.append(Headline("first chunk", as_ms(serving.first_chunk.p50_ms), _tail(serving.first_chunk)))
    rows.append(
        Headline("requests/s", f"{serving.calls_per_s:.1f}", f"at a mean concurrency of {serving.concurrency:.1f}")
    )
    if serving.gpu_ms_per_call is not None:
        copied = f"{as_size(serving.h2d_bytes_per_call)} copied in and {as_size(serving.d2h_bytes_per_call)} out"
        rows.append(Headline("GPU time per call", as_ms(serving.gpu_ms_per_call), copied))
    return rows


def _tail(times: Percentiles) -> str:
    return f"median; p95 {as_ms(times.p95_ms)}, p99 {as_ms(times.p99_ms)}"


def clock(summary: Summary) -> str:
    """What the times of operators and layers are."""
    return "CPU time" if summary.attribution and summary.attribution.clock == "cpu" else "kernel time"


def full_trace(summary: Summary) -> str:
    """How to open the capture, with code in backticks. Empty where no profiler made one."""
    how = {
        "torch": "opens the full trace in Perfetto",
        "nsys": "gives the `nsys-ui` command that opens the full trace",
        "ncu": "gives the `ncu-ui` command that opens the full report",
    }.get(summary.source.tool)
    return f"`stepsight view FOLDER` {how}. FOLDER is the one that holds {summary.source.file}." if how else ""


def parts(summary: Summary) -> list[Part]:
    """Where the GPU's time goes in the step of the headline. Kinds that took none are left out."""
    return _parts(summary, job_breakdown(summary), KINDS)


def tensor_shares(summary: Summary) -> str:
    """How the tensor cores' figures relate, since each is a share of something else. Empty if no kernel used them."""
    part = next((part for part in parts(summary) if part.kind == "tensor"), None)
    if part is None or summary.tensor.kernel_time_pct is None:
        return ""
    text = (
        f"Kernels that use tensor cores run for {as_pct(part.pct)} of {headline_span(summary)}. Tensor-core time, "
        f"{as_pct(summary.tensor.kernel_time_pct)}, is their share of kernel time alone, without copies and idle time."
    )
    if (active_pct := headline_figures(summary).tensor_active_pct) is not None:
        text += f" Tensor activity, {as_pct(active_pct)}, counts only the cycles in which the tensor cores worked."
    return text


def categories(summary: Summary) -> list[Part]:
    """The kernels' time by category, longest first."""
    times = {name: each.ms for name, each in sorted(summary.categories.items(), key=lambda item: -item[1].ms)}
    return _parts(summary, times, {})


def _parts(summary: Summary, times: dict[str, float], names: dict[str, str]) -> list[Part]:
    times = {kind: time for kind, time in times.items() if time > 0}
    shares = {kind: 100 * time / sum(times.values()) for kind, time in times.items()}
    rounded = _round_to_100(shares)
    return [
        Part(kind, names.get(kind, kind), as_ms(summary.per_step(times[kind])), shares[kind], rounded[kind])
        for kind in times
    ]


def overhead_part(summary: Summary) -> Part | None:
    """What the profiler added to the other parts, as a share of their sum. None if nothing, or if that is unknown."""
    time, whole = profiler_overhead_ms(summary), sum(job_breakdown(summary).values())
    if not (time and whole):
        return None
    share = 100 * time / whole
    return Part("profiler", KINDS["profiler"], as_ms(summary.per_step(time)), share, round(share))


def _round_to_100(shares: dict[str, float]) -> dict[str, int]:
    """Round all down, and then up again those that lost the most."""
    rounded = {kind: int(share) for kind, share in shares.items()}
    for kind in sorted(shares, key=lambda kind: rounded[kind] - shares[kind])[: 100 - sum(rounded.values())]:
        rounded[kind] += 1
    return rounded
