"""What copies cost."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis.intervals import Intervals, covering, intersect, length, overlap
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import duration, ms, pct
from stepsight.readers.tables import UNKNOWN, Capture
from stepsight.summary.figures import Copies, Transfers


def copy_figures(capture: Capture, scope: Scope, devices: list[int], notes: list[str]) -> Copies:
    copies = scope.counted.copies
    crossing = _crossing(copies)
    exposed = in_window = _exposed(capture, crossing, scope.window)
    if scope.calls is not None:  # A server's other calls spend the window's time on copies too.
        every = _crossing(capture.copies)
        every = every[(every["process"] == scope.calls.process) & every["device"].isin(devices)]
        in_window = _exposed(capture, every, scope.window)
    if (copies["bytes"] == UNKNOWN).any() or (crossing["pageable"] == UNKNOWN).any():
        notes.append(
            "The capture lacks the size or the kind of CPU memory (pinned or pageable) of some copies, so those "
            "totals are unknown."
        )
    return Copies(
        h2d=_transfers(copies[copies["direction"] == "h2d"]),
        d2h=_transfers(copies[copies["direction"] == "d2h"]),
        d2d=_transfers(copies[copies["direction"] == "d2d"].assign(pageable=0)),
        exposed_ms=ms(exposed),
        overhead_pct=pct(in_window, length(scope.window) * len(devices)),
    )


def _crossing(copies: pd.DataFrame) -> pd.DataFrame:
    return copies[copies["direction"].isin(["h2d", "d2h"])]


def _exposed(capture: Capture, crossing: pd.DataFrame, window: Intervals) -> int:
    exposed = 0
    for device, own in crossing.groupby("device"):
        copying = intersect(covering(own), window)
        # Any kernel hides a copy, whoever launched it.
        computing = covering(*(rows[rows["device"] == device] for rows in (capture.kernels, capture.graphs)))
        exposed += length(copying) - overlap(copying, computing)
    return exposed


def _transfers(copies: pd.DataFrame) -> Transfers:
    time = duration(copies)
    figures = Transfers(count=len(copies), ms=ms(time))
    if not (copies["bytes"] == UNKNOWN).any():
        figures.bytes = int(copies["bytes"].sum())
        figures.gb_per_s = round(figures.bytes / time, 4) if time else None
        if not (copies["pageable"] == UNKNOWN).any():
            figures.pageable_bytes = int(copies.loc[copies["pageable"] == 1, "bytes"].sum())
    return figures
