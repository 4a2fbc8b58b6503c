"""Which steps a window holds, and how long one takes with and without the profiler."""

from __future__ import annotations

import pandas as pd

from stepsight import markers
from stepsight.analysis.intervals import Intervals, length
from stepsight.analysis.units import ms, pct
from stepsight.readers.tables import UNKNOWN
from stepsight.summary.figures import Steps


def step_figures(steps: pd.DataFrame, opens: pd.DataFrame, window: Intervals, notes: list[str]) -> Steps:
    """`opens` are the marks with which windows began, whose facts hold the baseline."""
    count = int(steps["process"].value_counts().max())
    first = int(steps["number"].iloc[0])
    facts = markers.window_facts(opens["name"].iloc[0]) if len(opens) else {}
    figures = Steps(
        first=None if first == UNKNOWN else first,
        count=count,
        mean_ms=ms(length(window) / count),
        baseline_ms=markers.fact(facts, "baseline_ms", float),
        paused_ms=ms((window[1:, 0] - window[:-1, 1]).sum()),
        stage=facts.get("stage"),
        global_step=markers.fact(facts, "global_step", int),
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
        notes.append(f"{why} an unprofiled step, so the profiler's own slowdown is unknown.")
    return figures
