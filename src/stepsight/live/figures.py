"""From the laps that a `StepMeter` timed to a reading's step time, throughput, MFU and memory."""

from __future__ import annotations

from collections.abc import Sequence

from stepsight.live.meter import Lap
from stepsight.live.reading import StepFigures
from stepsight.summary import Summary
from stepsight.summary.model import Throughput


def step_figures(laps: Sequence[Lap], window: Summary | None, batch_size: int | None) -> StepFigures:
    """`window` is the latest. Its counts stand in where the loop shows no batches, or they can't be counted."""
    if not laps:
        return StepFigures()
    steps, seconds = sum(lap.steps for lap in laps), sum(lap.seconds for lap in laps)
    data_seconds = sum(lap.data_seconds for lap in laps)
    in_window = window.throughput if window else Throughput()
    samples, tokens = sum(lap.samples for lap in laps) / steps, sum(lap.tokens for lap in laps) / steps
    step = Throughput(  # NaN is not above 0 either.
        samples_per_step=samples if samples > 0 else in_window.samples_per_step or batch_size,
        tokens_per_step=tokens if tokens > 0 else None,
    )
    if step.tokens_per_step is None and in_window.tokens_per_step:
        step.tokens_per_step = in_window.tokens_per_step * _size_against(step, in_window)
    steps_per_s = steps / seconds
    return StepFigures(
        step_ms=1e3 / steps_per_s,
        samples_per_s=step.samples_per_step and step.samples_per_step * steps_per_s,
        tokens_per_s=step.tokens_per_step and step.tokens_per_step * steps_per_s,
        mfu_pct=None if window is None else _mfu_pct(window, steps_per_s * _size_against(step, in_window)),
        data_wait_pct=min(100 * data_seconds / seconds, 100) if data_seconds else None,
        timed_steps=steps,
    )


def _size_against(step: Throughput, in_window: Throughput) -> float:
    """How many of the window's steps one of these amounts to."""
    if step.tokens_per_step and in_window.tokens_per_step:
        return step.tokens_per_step / in_window.tokens_per_step
    if step.samples_per_step and in_window.samples_per_step:
        return step.samples_per_step / in_window.samples_per_step
    return 1


def _mfu_pct(window: Summary, steps_per_s: float) -> float | None:
    compute = window.compute
    if not (compute.mfu_pct and compute.flops and compute.peak_tflops and window.steps.count):
        return None
    flops_per_step = (compute.flops - (compute.recomputed_flops or 0)) / window.steps.count
    return 100 * flops_per_step * steps_per_s / (compute.peak_tflops * 1e12 * len(window.gpu.devices))
