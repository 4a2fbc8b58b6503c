"""How much of the GPU a job uses: its MFU, its throughput and its memory."""

from __future__ import annotations

import pandas as pd

from stepsight import markers
from stepsight.analysis.units import pct
from stepsight.summary import Summary
from stepsight.summary.model import Compute, Memory, Throughput
from stepsight.summary.unprofiled import NO_WHOLE_STEP
from stepsight.system.gpu_peaks import Peaks, peaks_of

_NEGLIGIBLE = 0.05  # Of the matrix work's time. With more of it uncounted, a total of FLOPs would mislead.
# From the highest MFU down: the least for which each is said.
_VERDICTS = (
    (55, "That is near the most that a whole model reaches: large matrix products alone get 65 to 80%."),
    (35, "That is where well-tuned training of large transformers is, at 35 to 55%."),
    (20, "That is below the 35 to 55% of well-tuned large transformers, and usual for small or convolutional models."),
    (0, "That is far below the 35 to 55% of well-tuned large transformers."),
)


def counted_flops(flops: float, uncounted_time: float, matrix_time: float) -> int | None:
    return None if uncounted_time > _NEGLIGIBLE * matrix_time else round(flops)


def gpu_peaks(summary: Summary, facts: dict[str, str]) -> Peaks:
    """The user's figure comes first. GPUs of several kinds have no one peak."""
    names = set(summary.gpu.devices)
    peaks = peaks_of(names.pop()) if len(names) == 1 else Peaks()
    given = _amount(facts, "peak_tflops")
    return peaks._replace(tflops=given) if given and summary.gpu.devices else peaks


def compute_figures(summary: Summary, work: pd.DataFrame, peaks: Peaks, notes: list[str]) -> Compute:
    figures = Compute(peak_tflops=peaks.tflops, peak_gb_per_s=peaks.gb_per_s)
    if summary.attribution is None:
        return figures
    opaque = (summary.gpu.graph_ms or 0) * 1e6
    uncounted = work.loc[work["lacks_flops"], "time"].sum() + opaque
    matrix = work.loc[work["is_matrix"], "time"].sum() + opaque
    figures.flops = counted_flops(work["flops"].sum(), uncounted, matrix)
    if figures.flops is None:
        notes.append(
            f"There is no MFU, since {100 * uncounted / matrix:.0f}% of the matrix work's time has no count of FLOPs. "
            "FLOPs are counted only for torch's own operators, recorded with their shapes (record_shapes=True), and "
            "not for Triton kernels, custom kernels or CUDA graphs."
        )
        return figures
    figures.recomputed_flops = round(work["recomputed"].sum())
    if not summary.gpu.devices:
        return figures
    if peaks.tflops is None:
        notes.append(
            "There is no MFU, since this GPU's peak is not known. Set peak_tflops to its dense 16-bit TFLOP/s."
        )
    elif span_ms := _span_ms(summary):
        peak_per_ms, gpu_ms, matrix_ms = peaks.tflops * 1e9, span_ms * len(summary.gpu.devices), matrix / 1e6
        figures.mfu_pct = pct(figures.flops - figures.recomputed_flops, peak_per_ms * gpu_ms)
        if figures.mfu_pct and matrix_ms:
            while_running = 100 * figures.flops / (peak_per_ms * matrix_ms)
            figures.verdict = _verdict(figures.mfu_pct, while_running, min(100 * matrix_ms / gpu_ms, 100))
    return figures


def throughput_figures(summary: Summary, facts: dict[str, str], notes: list[str]) -> Throughput:
    samples, tokens = _amount(facts, "samples_per_step"), _amount(facts, "tokens_per_step")
    figures = Throughput(samples_per_step=samples, tokens_per_step=tokens)
    if summary.unit != "step" or NO_WHOLE_STEP in summary.notes or not (span_ms := _span_ms(summary)):
        return figures
    steps_per_s = 1000 * (summary.steps.count or 1) / span_ms
    if samples:
        figures.samples_per_s = round(samples * steps_per_s, 4)
    elif facts:
        notes.append("The batch size was not found, so samples/s is unknown. Set batch_size.")
    if tokens:
        figures.tokens_per_s = round(tokens * steps_per_s, 4)
    return figures


def memory_figures(facts: dict[str, str]) -> Memory:
    amounts = {name: _amount(facts, name) for name in Memory.__struct_fields__}
    return Memory(**{name: round(amount) for name, amount in amounts.items() if amount is not None})


def _amount(facts: dict[str, str], name: str) -> float | None:
    value = markers.fact(facts, name, float)
    return value if value is not None and 0 <= value < 2**63 else None


def _span_ms(summary: Summary) -> float | None:
    """How long the window's steps take with no profiler, where that is known."""
    if summary.unprofiled.step_ms is None:
        return summary.window_ms
    return summary.unprofiled.step_ms * (summary.steps.count or 1)


def _verdict(mfu_pct: float, matrix_pct: float, matrix_time_pct: float) -> str:
    """`matrix_pct` is the share of the peak that the matrix work reaches while it runs."""
    comparison = next(words for least, words in _VERDICTS if mfu_pct >= least)
    return (
        f"The model's FLOPs are {mfu_pct:.0f}% of the GPU's 16-bit peak. {comparison} Matrix products, convolutions "
        f"and attention run for {matrix_time_pct:.0f}% of the time, and then reach {matrix_pct:.0f}% of the peak."
    )
