"""Cuts a GPU's idle time by what the GPU was waiting for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from stepsight.analysis.intervals import Intervals, covering, intersect, subtract, union
from stepsight.analysis.queue import long_gaps, split_idle
from stepsight.readers.tables import Capture


class Gaps(NamedTuple):
    """Parts of one GPU's idle time that don't overlap. The rest is the GPU's own, between one kernel and the next."""

    staging: Intervals  # The host was preparing a copy of pageable memory.
    unseen: Intervals  # The host, or work that it had launched, waited for something that the capture doesn't show.
    starved: Intervals  # Nothing was queued. Only this part is the fault of the host's pace.


def cut_gaps(capture: Capture, idle: Intervals, waits: pd.DataFrame, *, device: int, process: int) -> Gaps:
    """`waits` are the host's, from `waits_of`."""
    queued, starved = split_idle(capture, idle, device)
    staging = intersect(subtract(idle, queued), covering(waits[waits["bulk_pageable"]]))
    syncs = covering(waits[~waits["bulk_pageable"]])
    waiting = np.concatenate([long_gaps(intersect(idle, syncs)), long_gaps(queued)])
    unseen = union(waiting[:, 0], waiting[:, 1])
    unseen = subtract(intersect(_from_graph_launch(capture, process, unseen, syncs), idle), staging)
    return Gaps(staging, unseen, starved=subtract(subtract(starved, staging), unseen))


def _from_graph_launch(capture: Capture, process: int, unseen: Intervals, syncs: Intervals) -> Intervals:
    """A wait that follows the launch of a graph with no recorded kernels shows that it has been running since."""
    graphs = capture.launches[capture.launches["graph"] & (capture.launches["process"] == process)]
    if graphs.empty or not len(unseen):
        return unseen
    recorded = pd.concat([rows.loc[rows["process"] == process, "correlation"] for rows in capture.work])
    launches = np.sort(graphs.loc[~graphs["correlation"].isin(recorded.unique()), "end"])
    starts = unseen[:, 0]
    last = np.searchsorted(launches, starts, side="right") - 1
    since = np.append(launches, 0)[last]
    # A synchronization that ended in between found that graph done.
    running = (last >= 0) & (np.searchsorted(syncs[:, 1], since) == np.searchsorted(syncs[:, 1], starts))
    return union(np.where(running, since, starts), unseen[:, 1])
