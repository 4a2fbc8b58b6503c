"""Whether a GPU had work in its queue while it was idle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis.intervals import Intervals, union
from stepsight.readers.tables import MAX_TIME_NS, Capture

LAUNCH_NS = 10_000  # About what one launch takes, on the host and on its way to the GPU.
LONG_GAP_NS = 1_000_000  # Launches, and a framework's hooks between steps, leave shorter gaps.


class Idle(NamedTuple):
    """A GPU's idle time. What is in neither part passed while the call that queues its next work was under way."""

    queued: Intervals  # Launched work waited: for another GPU or process, or for work that the capture doesn't show.
    starved: Intervals  # The host had yet to launch more.


def split_idle(capture: Capture, idle: Intervals, device: int) -> Idle:
    work = pd.concat([rows.loc[rows["device"] == device, ["start", "launched"]] for rows in capture.work])
    order = np.argsort(work["start"].to_numpy(), kind="stable")
    starts, launches = work["start"].to_numpy()[order], np.append(work["launched"].to_numpy()[order], MAX_TIME_NS)
    since, until = idle.T
    # For each gap, the first launch of all the work that runs after it.
    launched = np.minimum.accumulate(launches[::-1])[::-1][np.searchsorted(starts, until)]
    arrived = np.clip(_returned(capture, launched) + LAUNCH_NS, since, until)
    late = launched > since - LAUNCH_NS
    return Idle(queued=union(arrived, until), starved=union(since[late], arrived[late]))


def long_gaps(gaps: Intervals) -> Intervals:
    return gaps[gaps[:, 1] - gaps[:, 0] >= LONG_GAP_NS]


def _returned(capture: Capture, launched: NDArray[np.int64]) -> NDArray[np.int64]:
    """When the calls that began at these times ended. One that loads its kernel or stages a copy takes long."""
    calls = pd.concat([rows[["start", "end"]] for rows in (capture.launches, capture.waits)])
    order = np.argsort(calls["start"].to_numpy(), kind="stable")
    starts, ends = (np.append(calls[edge].to_numpy()[order], MAX_TIME_NS) for edge in ("start", "end"))
    at = np.searchsorted(starts, launched)
    return np.where(starts[at] == launched, np.maximum(ends[at], launched), launched)
