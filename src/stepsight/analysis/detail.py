"""What a window's detail says of its timed steps, whose own operators were not recorded."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis.step_times import step_of
from stepsight.readers.tables import BLOCK, GRID

_SAME_KERNEL = ["process", "name", *GRID, *BLOCK]


def twins(timed: pd.DataFrame, in_detail: pd.DataFrame, steps: pd.DataFrame) -> pd.Series[int]:
    """By the index of a timed step's kernel, that of the same launch in the detail, where it has one.

    A step's nth launch of a kernel, with one grid and block, is the detail's nth.
    """
    step = step_of(timed, steps, "launched")
    pairs = _numbered(timed.assign(step=step), within=["step"]).merge(_numbered(in_detail), on=[*_SAME_KERNEL, "nth"])
    return pairs.set_index("row_x")["row_y"]


def _numbered(kernels: pd.DataFrame, within: list[str] | None = None) -> pd.DataFrame:
    kernels = kernels.sort_values(["launched", "correlation"], kind="stable")
    nth = kernels.groupby([*(within or []), *_SAME_KERNEL], observed=True).cumcount()
    return kernels[_SAME_KERNEL].assign(nth=nth, row=kernels.index)
