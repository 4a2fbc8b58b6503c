"""Which steps a window holds, and how long one takes with and without the profiler."""

from __future__ import annotations

import pandas as pd

from stepsight import markers
from stepsight.analysis.baseline import read_baseline
from stepsight.analysis.intervals import Intervals, length
from stepsight.analysis.step_times import step_times
from stepsight.analysis.units import ms, pct
from stepsight.readers.tables import UNKNOWN, Capture, rows_named
from stepsight.summary import Summary
from stepsight.summary.figures import Steps
from stepsight.summary.unprofiled import unprofiled_of

_MISFIT_PCT = 10  # A baseline that is further than this from what the window allows is not of like steps.


def marks_of_kind(marks: pd.DataFrame, kind: str) -> pd.DataFrame:
    return marks[rows_named(marks, lambda name: markers.kind_of(name) == kind)]


def step_figures(
    counted: Capture, steps: pd.DataFrame, marks: pd.DataFrame, window: Intervals, notes: list[str]
) -> Steps:
    """The facts of `marks` hold the baseline."""
    opens, jobs = marks_of_kind(marks, markers.WINDOW), marks_of_kind(marks, markers.JOB)
    count = int(steps["process"].value_counts().max())
    first = int(steps["number"].iloc[0])
    facts = markers.window_facts(opens["name"].iloc[0]) if len(opens) else {}
    job_facts = markers.window_facts(jobs["name"].iloc[0]) if len(jobs) else {}
    baseline = read_baseline(job_facts | facts, (step_times(counted, steps, window) / 1e6).tolist(), notes)
    figures = Steps(
        first=None if first == UNKNOWN else first,
        count=count,
        mean_ms=ms(length(window) / count),
        baseline_ms=baseline.step_ms,
        paused_ms=ms((window[1:, 0] - window[:-1, 1]).sum()),
        stage=facts.get("stage"),
        global_step=markers.fact(facts, "global_step", int),
        baseline_blocks_ms=baseline.blocks_ms,
    )
    if figures.first is None:
        notes.append("The step ranges carry no numbers, so the first step's number is unknown.")
    if len(opens) > 1:
        notes.append(f"The capture holds {len(opens)} windows, which are counted together.")
    if figures.paused_ms:
        notes.append(f"{figures.paused_ms:.1f} ms between steps (validation, an epoch's end or a pause) is left out.")
    if figures.baseline_ms:
        figures.slowdown_pct = pct(length(window) / count / 1e6 - figures.baseline_ms, figures.baseline_ms)
    else:
        why = "Too few steps ran before the window to time" if len(opens) else "The capture does not record"
        notes.append(f"{why} an unprofiled step, so the figures include profiler overhead.")
    return figures


def add_unprofiled(summary: Summary) -> None:
    """Add the job's figures with no profiler, and a note where the baseline and the window don't fit each other."""
    summary.unprofiled = unprofiled_of(summary)
    steps, notes = summary.steps, summary.notes
    if summary.serving:  # A server's baseline is its latency, which has a note of its own.
        return
    if steps.mean_ms is None:
        notes.append("With no steps there is no unprofiled step, so the figures include profiler overhead.")
    elif (step_ms := summary.unprofiled.step_ms) is None:
        if steps.baseline_ms:
            notes.append(
                "No whole step was recorded to compare with the unprofiled ones, so the figures include profiler "
                "overhead."
            )
    elif steps.mean_ms < step_ms * (1 - _MISFIT_PCT / 100):
        notes.append(
            "The unprofiled steps were slower than the profiled ones. They may include warm-up (raise skip), or a "
            "stall that the window missed (raise count)."
        )
    elif (busy_ms := steps.mean_ms * (summary.gpu.busy_pct or 0) / 100) > step_ms * (1 + _MISFIT_PCT / 100):
        notes.append(
            f"A profiled step kept the GPU busy for {busy_ms:.2f} ms, which is longer than an unprofiled step, so the "
            "unprofiled shares may be too high. The steps differ in their work, or wait for other profiled ranks."
        )
