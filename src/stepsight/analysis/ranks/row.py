"""One rank's step, cut into its own work and its waiting for the others."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.intervals import Intervals, covering, elapsed, intersect, length, overlap, subtract
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.phases import phase_names
from stepsight.analysis.ranks.split import without
from stepsight.analysis.steps import Scope, launched_in
from stepsight.analysis.units import duration, ms
from stepsight.analysis.window import ends_with_work
from stepsight.readers.tables import UNKNOWN, Capture, rows_named
from stepsight.summary import Summary
from stepsight.summary.ranks import Rank, StepTimes

MAX_STEPS = 200
_MAX_PHASES = 16
_ENDED_EARLY = "The recording ended before its window did, so this rank may have died or been stuck."
_ON_HOST = ("gloo:", "mpi:")  # torch's ranges around collectives that run on the host.
_NO_PHASES = (*_ON_HOST, "nccl", "FSDP::", "FullyShardedDataParallel.")


def rank_row(rank: int, capture: Capture, scope: Scope, summary: Summary) -> Rank:
    window, count = scope.window, scope.steps.count or 1
    if scope.step_ranges is not None:  # An nsys report also holds the ranks that were not chosen.
        present = {int(process) for rows in (*capture.work, capture.ranges) for process in rows["process"].unique()}
        if others := present - set(scope.host):
            capture = without(capture, others)
    collective = rows_named(capture.kernels, is_communication)
    computing = intersect(covering(capture.kernels[~collective], capture.graphs), window)
    on_host = capture.ranges[rows_named(capture.ranges, lambda name: name.startswith(_ON_HOST))]
    communication = intersect(covering(capture.kernels[collective], on_host), window)
    exposed = subtract(communication, computing)
    phases = _phases(scope)
    traced = bool(len(communication))
    waiting = exposed if traced else _could_wait(phases, window)
    rest = window if waiting is None else subtract(window, waiting)
    if traced:
        rest = subtract(rest, computing)

    def per_step(nanoseconds: int) -> float:
        return ms(nanoseconds / count)

    host = {name: per_step(overlap(spans, rest)) for name, spans in phases.items()}
    for spans in phases.values():
        rest = subtract(rest, spans)
    has_gpu = summary.gpu.busy_pct is not None
    kernels = scope.counted.kernels[~rows_named(scope.counted.kernels, is_communication)]
    gpu = {name: duration(kernels[launched_in(kernels, dict.fromkeys(scope.host, at))]) for name, at in phases.items()}
    return Rank(
        rank=rank,
        step_ms=per_step(length(window)),
        work_ms=per_step(length(window) - length(exposed)) if traced else None,
        communication_ms=per_step(length(communication)) if traced else None,
        exposed_communication_ms=per_step(length(exposed)) if traced else None,
        gpu_busy_pct=summary.gpu.busy_pct,
        tool=capture.tool,
        kernel_ms=per_step(length(computing)) if has_gpu else None,
        host_ms=host | {"": per_step(length(rest))},
        gpu_ms={name: per_step(time) for name, time in gpu.items() if time},
        laps=_step_times(scope, waiting),
        ended=_ENDED_EARLY if _ended_early(capture) else None,
    )


def _ended_early(capture: Capture) -> bool:
    marks = {markers.kind_of(name) for name in capture.ranges.loc[capture.ranges["own"], "name"].unique()}
    return markers.WINDOW in marks and markers.WINDOW_END not in marks


def _phases(scope: Scope) -> dict[str, Intervals]:
    ranges = scope.counted.ranges
    ranges = ranges[ranges["process"].isin(scope.host) & ~rows_named(ranges, lambda name: name.startswith(_NO_PHASES))]
    spans = {name: covering(ranges[ranges["name"] == name]) for name in phase_names(ranges, [])[:_MAX_PHASES]}
    # The host can be through its first steps before the window starts.
    counted = [scope.window, *scope.host.values()]
    return {name: each for name, each in spans.items() if any(overlap(each, times) for times in counted)}


def _could_wait(phases: dict[str, Intervals], window: Intervals) -> Intervals | None:
    """With no collective in sight: ranks leave the backward pass together, and none waits for another in its loader."""
    if "backward" in phases:
        return intersect(phases["backward"], window)
    return subtract(window, phases["data"]) if "data" in phases else None


def _step_times(scope: Scope, waiting: Intervals | None) -> StepTimes | None:
    """A step lasts until the work that it launched has ended, since the host can be steps ahead."""
    window, steps = scope.window, scope.step_ranges
    if not len(window):
        return None
    ends, numbers = window[-1:, 1], None
    if steps is not None:
        work = pd.concat([rows[["launched", "end"]] for rows in scope.counted.work])
        ends = np.maximum.accumulate(ends_with_work(steps, work))[:MAX_STEPS]
        numbers = None if (steps["number"] == UNKNOWN).any() else steps["number"].iloc[:MAX_STEPS].tolist()
    edges = np.maximum.accumulate(np.append(window[0, 0], ends))
    return StepTimes(numbers, _between(window, edges), None if waiting is None else _between(waiting, edges))


def _between(spans: Intervals, edges: NDArray[np.int64]) -> list[float]:
    return [ms(time) for time in np.diff(elapsed(spans, edges))]
