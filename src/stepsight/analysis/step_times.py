"""Which of a window's steps a row of the capture belongs to, and how long each step took."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis.intervals import Intervals, elapsed
from stepsight.readers.tables import UNKNOWN, Capture


def step_of(rows: pd.DataFrame, steps: pd.DataFrame, column: str) -> NDArray[np.int64]:
    """The place in the window of the step in which each row's time falls, or UNKNOWN. Processes share places."""
    places, times = np.full(len(rows), UNKNOWN), rows[column].to_numpy()
    for process, own in steps.groupby("process"):
        mine = (rows["process"] == process).to_numpy()
        found = np.searchsorted(own["start"], times[mine], side="right") - 1
        places[mine] = np.where(times[mine] < own["end"].to_numpy()[found], found, UNKNOWN)
    return places


def step_times(counted: Capture, steps: pd.DataFrame, window: Intervals) -> NDArray[np.int64]:
    """The window, cut where each step was done on both host and GPU. The host's ranges alone can run far ahead."""
    if not len(window):
        return np.array([], dtype=np.int64)
    places = steps.groupby("process").cumcount().to_numpy()
    done = np.full(places.max() + 1, window[0, 0])
    np.maximum.at(done, places, steps["end"].to_numpy())
    for work in counted.work:
        np.maximum.at(done, step_of(work, steps, "launched"), work["end"].to_numpy())
    return np.diff(elapsed(window, np.maximum.accumulate(done)), prepend=0)
