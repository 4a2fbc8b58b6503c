"""What a window's detail says of its timed steps, whose own operators and lines were not recorded."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from stepsight import markers
from stepsight.analysis.intervals import contains, covering
from stepsight.readers.tables import BLOCK, GRID, Capture, LaunchId, Operator, rows_named

_SAME_KERNEL = ["process", "name", *GRID, *BLOCK]


class Detail(NamedTuple):
    """Both are tables of RANGES."""

    ranges: pd.DataFrame  # The times in which operators were recorded.
    lines: pd.DataFrame  # Samples of the job's line of Python, which is their `name`.


def find_detail(marks: pd.DataFrame) -> Detail:
    lines = marks[rows_named(marks, lambda name: name.startswith(f"{markers.LINE} "))]
    lines = lines.assign(name=[name.partition(" ")[2] for name in lines["name"]])
    return Detail(marks[marks["name"] == markers.DETAIL], lines)


def operators_of_steps(capture: Capture, detail: Detail, steps: pd.DataFrame) -> dict[LaunchId, Operator]:
    """A step's nth launch of a kernel, with one grid and block, takes the operator of the detail's nth."""
    operators = dict(capture.operators)
    if not operators:
        return operators
    for process in detail.ranges["process"].unique():
        ranges = detail.ranges[detail.ranges["process"] == process]
        kernels = capture.kernels[capture.kernels["process"] == process].sort_values(["launched", "correlation"])
        labelled = kernels[contains(covering(ranges), kernels["launched"])]
        own_steps = steps[steps["process"] == process]
        timed = kernels[contains(covering(own_steps), kernels["launched"])]
        timed = timed.assign(step=np.searchsorted(own_steps["start"], timed["launched"], side="right"))
        pairs = _numbered(timed, within=["step"]).merge(_numbered(labelled), on=[*_SAME_KERNEL, "nth"])
        for own, twin in zip(pairs["correlation_x"], pairs["correlation_y"], strict=True):
            if operator := capture.operators.get((process, twin)):
                operators[process, own] = operator
    return operators


def _numbered(kernels: pd.DataFrame, within: list[str] | None = None) -> pd.DataFrame:
    nth = kernels.groupby([*(within or []), *_SAME_KERNEL], observed=True).cumcount()
    return kernels[[*_SAME_KERNEL, "correlation"]].assign(nth=nth)
