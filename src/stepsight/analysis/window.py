"""The time that a capture's steps span, on the GPU and on the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.intervals import Intervals, covering, intersect, length, subtract, union
from stepsight.analysis.queue import LAUNCH_NS, LONG_GAP_NS, long_gaps, split_idle
from stepsight.analysis.units import ms
from stepsight.readers.tables import Capture

_Times = NDArray[np.int64]


class Window(NamedTuple):
    """The window, and the host's side of it, which begins earlier where the host is ahead of the GPU."""

    spans: Intervals
    on_host: dict[int, Intervals]  # By process.


def find_window(
    capture: Capture, counted: Capture, steps: pd.DataFrame, marks: pd.DataFrame, notes: list[str]
) -> Window:
    """Each unbroken run of steps spans from the end of the GPU's backlog to the end of the work that it launched."""
    every_work = pd.concat([rows[["process", "device", "launched", "end"]] for rows in counted.work])
    breaks = marks[marks["name"].isin([markers.PAUSE, markers.WINDOW_END])]
    spans, on_host = [], {}
    for process in map(int, steps["process"].unique()):
        own, work = steps[steps["process"] == process], every_work[every_work["process"] == process]
        times = breaks.loc[breaks["process"] == process, "start"].to_numpy()
        runs = own.groupby(np.searchsorted(times, own["start"], side="right")).agg({"start": "min", "end": "max"})
        ends = ends_with_work(runs, work)
        starts = _after_backlog(capture, process, runs, ends, own, work)
        kernels = counted.kernels.loc[counted.kernels["process"] == process, ["device", "launched", "start"]]
        if len(own) > 1 and (unseen := _unseen_backlog(capture, kernels, union(starts, ends))):
            starts[0] += unseen
            notes.append(
                f"The first kernel waited {ms(unseen):.1f} ms for a GPU that shows no work, as it does behind work "
                "that was queued before recording began. The window starts after that."
            )
        spans.append(runs.assign(start=starts, end=ends))
        on_host[process] = subtract(covering(runs), _waits_for_backlog(capture, process, runs, starts, ends))
    return Window(covering(*spans), on_host)


def ends_with_work(spans: pd.DataFrame, work: pd.DataFrame) -> _Times:
    """When each span is done: at its own end, or at that of the last work that it launched. Spans are in order."""
    ends = spans["end"].to_numpy(np.int64, copy=True)
    np.maximum.at(ends, np.searchsorted(spans["start"], work["launched"], side="right") - 1, work["end"].to_numpy())
    return ends


def _after_backlog(
    capture: Capture, process: int, runs: pd.DataFrame, run_ends: _Times, steps: pd.DataFrame, work: pd.DataFrame
) -> _Times:
    """When each run starts: with its first step, or once its GPUs are done with what the process launched before."""
    starts, devices = runs["start"].to_numpy(np.int64, copy=True), work["device"].unique()
    columns = ["process", "device", "launched", "end"]
    earlier = pd.concat([rows.loc[rows["launched"] < starts[-1], columns] for rows in capture.work])
    earlier = earlier[(earlier["process"] == process) & earlier["device"].isin(devices)]
    if earlier.empty:
        return starts
    # What outlasts a run's first step on the GPU, as a resident kernel does, runs beside the steps and isn't ahead.
    launching = np.unique(np.searchsorted(steps["start"], work["launched"], side="right") - 1)
    first = np.searchsorted(steps["start"].to_numpy()[launching], starts)
    first_done = ends_with_work(steps, work)[launching].take(first, mode="clip")
    limits = np.minimum(first_done, run_ends)
    run, ends = np.searchsorted(starts, earlier["launched"], side="right"), earlier["end"].to_numpy()
    ahead = ends < limits[run]
    np.maximum.at(starts, run[ahead], ends[ahead])
    return starts


def _unseen_backlog(capture: Capture, kernels: pd.DataFrame, window: Intervals) -> int:
    """How long after the window's start the GPU ran work from before the recording, which tools often leave out.

    It shows as a long wait of the first kernel. Where later kernels wait too, the waiting is part of the steps.
    """
    if kernels.empty or not len(window):
        return 0
    device, launched, start = map(int, kernels.iloc[int(kernels["start"].argmin())])
    if start - max(launched, window[0, 0]) < LONG_GAP_NS or start >= window[0, 1]:
        return 0
    idle = subtract(window, covering(*(rows[rows["device"] == device] for rows in capture.work)))
    waits = long_gaps(split_idle(capture, idle, device).queued)
    before = length(waits[waits[:, 0] < start])
    return start - int(window[0, 0]) if before > 2 * (length(waits) - before) else 0


def _waits_for_backlog(capture: Capture, process: int, runs: pd.DataFrame, starts: _Times, ends: _Times) -> Intervals:
    """The host's waiting that the backlog added: as much as the host is further ahead at a run's start than its end."""
    lead_lost = (starts - runs["start"].to_numpy()) - (ends - runs["end"].to_numpy())
    if not len(behind := np.flatnonzero(lead_lost > 0)):
        return union([], [])
    held_up = capture.launches.assign(start=capture.launches["start"] + LAUNCH_NS)  # By a full queue.
    waits = covering(*(calls[calls["process"] == process] for calls in (capture.waits, held_up)))
    added = []
    for run in behind:
        own = intersect(waits, covering(runs.iloc[run : run + 1]))
        since, until = own[own[:, 0] < starts[run]].T
        beyond = np.maximum((until - since).cumsum() - lead_lost[run], 0)
        added.append(union(since, until - beyond))
    return np.concatenate(added)
