"""Which stretch of a capture the timeline shows: the median step or call, or else everything."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis.calls import Calls
from stepsight.analysis.intervals import covering
from stepsight.analysis.steps import Scope, launched_in
from stepsight.analysis.window import ends_with_work
from stepsight.readers.tables import UNKNOWN

_WORTH_SHIFTING = 0.1  # Of the step. A smaller lag of the GPU is shown as it is.
_SPAN = ["start", "end", "process", "name"]


class Focus(NamedTuple):
    """The stretch to draw, and the host's ranges in it."""

    of: str
    start: int
    end: int
    host: dict[str, pd.DataFrame]  # Each host lane's ranges: `start`, `end`, `process` and `name`.
    owns: Callable[[pd.DataFrame], NDArray[np.bool_]]  # Which rows of GPU work are this step's.
    number: int | None = None
    shift: int = 0  # To add to the host's times.


def find_focus(scope: Scope) -> Focus:
    if scope.calls is not None:
        return _median_call(scope, scope.calls)
    if scope.step_ranges is not None:
        return _median_step(scope, scope.step_ranges)
    start, end = int(scope.window[0, 0]), int(scope.window[-1, 1])
    host = {"phases": scope.counted.ranges[_SPAN]}
    return Focus("capture", start, end, host=host, owns=lambda work: np.ones(len(work), dtype=bool))


def _median(lengths: NDArray[np.int64]) -> int:
    """The shorter of two middle ones, since a disturbance only ever adds time."""
    return int(np.argsort(lengths, kind="stable")[(len(lengths) - 1) // 2])


def _median_step(scope: Scope, every: pd.DataFrame) -> Focus:
    process = every["process"].value_counts(sort=False).idxmax()
    steps = every[every["process"] == process]
    begins, ends, launched = _step_bounds(scope, steps)
    # torch.profiler's last step is often a stub with no work in it.
    candidates = np.flatnonzero(launched) if launched.any() else np.arange(len(steps))
    index = int(candidates[_median((ends - begins)[candidates])])
    begin, end, step = int(begins[index]), int(ends[index]), steps.iloc[index]

    shared = np.minimum(every["end"], step["end"]) - np.maximum(every["start"], step["start"])
    beside = every.assign(shared=shared).sort_values("shared", ascending=False, kind="stable")
    beside = beside[(beside["shared"] > 0) | (beside.index == step.name)].drop_duplicates("process")
    spans = {int(each): covering(beside[beside["process"] == each]) for each in beside["process"]}
    kernels, copies, memsets, graphs = (rows[launched_in(rows, spans)] for rows in scope.counted.work)
    end = max([end, *(int(rows["end"].max()) for rows in (beside, kernels, copies, memsets, graphs) if len(rows))])

    # The host moves up to the GPU's work, but never so far that a kernel would seem to start before its launch.
    waits = [int((rows["start"] - rows["launched"]).min()) for rows in (kernels, graphs) if len(rows)]
    first, last = int(beside["start"].min()), int(beside["end"].max())
    shift = min(begin - first, end - last, *waits)
    if shift < _WORTH_SHIFTING * (end - begin):
        shift = 0

    ranges = scope.counted.ranges[_SPAN].merge(beside[["process", "start", "end"]], on="process", suffixes=("", "_of"))
    ranges = ranges.assign(
        start=ranges["start"].clip(ranges["start_of"]), end=ranges["end"].clip(None, ranges["end_of"])
    )
    named = beside.assign(name=["step" if each == UNKNOWN else f"step {each}" for each in beside["number"]])
    host = {"step": named[_SPAN], "phases": ranges[_SPAN]}
    number = None if step["number"] == UNKNOWN else int(step["number"])
    start = min(begin, first + shift)
    return Focus("step", start, end, host=host, owns=lambda work: launched_in(work, spans), number=number, shift=shift)


def _step_bounds(scope: Scope, steps: pd.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """When each step begins and ends, on the host and the GPU together, and whether it launched work.

    A step lasts from the end of the one before until both the host and the GPU are done with it.
    """
    work = pd.concat([rows[["process", "launched", "end"]] for rows in scope.counted.work])
    work = work[work["process"] == steps["process"].iloc[0]]
    starts, ends = steps["start"].to_numpy(), np.maximum.accumulate(ends_with_work(steps, work))
    launched = np.isin(np.arange(len(steps)), np.searchsorted(starts, work["launched"], side="right") - 1)
    resumed = scope.window[np.maximum(np.searchsorted(scope.window[:, 0], ends) - 1, 0), 0]
    return np.maximum(np.append(starts[0], ends[:-1]), resumed), ends, launched


def _median_call(scope: Scope, calls: Calls) -> Focus:
    call = calls.counted.iloc[_median((calls.counted["end"] - calls.counted["start"]).to_numpy())]
    number, start = int(str(call.name)), int(call["start"])
    work = pd.concat([rows.loc[rows["call"] == number, "end"] for rows in scope.counted.work])
    end = max(int(call["end"]), int(work.max()) if len(work) else 0)

    def owns(work: pd.DataFrame) -> NDArray[np.bool_]:
        whose, launched = calls.running(work["thread"], work["launched"]), work["launched"].to_numpy()
        shared = (whose == UNKNOWN) & (launched >= start) & (launched < call["end"])
        return np.asarray((work["process"].to_numpy() == calls.process) & ((whose == number) | shared))

    ranges = scope.counted.ranges[scope.counted.ranges["process"] == calls.process]
    whose = calls.owners(ranges)
    every = calls.every.assign(process=calls.process, name=[f"call {each}" for each in calls.every.index])[_SPAN]
    host = {
        "call": every.loc[[number]].assign(name=f"call {number} {call['handler']}".strip()),
        "phases": ranges.loc[whose == number, _SPAN],
        "shared": ranges.loc[whose == UNKNOWN, _SPAN],
        "other calls": every.drop(number),
    }
    return Focus("call", start, end, host=host, owns=owns, number=number)
