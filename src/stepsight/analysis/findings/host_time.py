"""What the host was doing: fetching input, or waiting for the GPU, and in which call."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepsight.analysis.intervals import Intervals, contains, covering, intersect, union
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture

BULK_BYTES = 2**18  # A smaller copy costs its latency, not its bandwidth: it is a synchronization.
LONG_GAP_NS = 1_000_000  # Launches, and a framework's hooks between steps, leave shorter gaps.


def host_span(scope: Scope, process: int) -> Intervals:
    """The window, less the ends of it in which only the GPU was still at work. For a server, the time in calls."""
    if scope.calls is not None:
        return intersect(covering(scope.calls.every), scope.window)
    if scope.step_ranges is None:
        return scope.window
    steps = scope.step_ranges[scope.step_ranges["process"] == process]
    runs = steps.groupby(np.searchsorted(scope.window[:, 0], steps["start"], side="right"))
    return union(runs["start"].min(), runs["end"].max())


def input_time(scope: Scope, process: int, span: Intervals) -> Intervals:
    """The phase `data`. With none, the time before a step's first launch, less what any loop spends there."""
    ranges = scope.counted.ranges
    data = ranges[(ranges["name"] == "data") & (ranges["process"] == process)]
    steps = scope.step_ranges if scope.calls is None else scope.calls.counted.assign(process=process)
    if len(found := intersect(covering(data), span)) or steps is None:
        return found
    steps = steps[steps["process"] == process].sort_values("start")
    launches = np.concatenate([rows.loc[rows["process"] == process, "launched"] for rows in scope.counted.work])
    launches.sort(kind="stable")
    first = np.append(launches, np.iinfo("int64").max)[np.searchsorted(launches, steps["start"])]
    since = steps["start"] if scope.calls else np.minimum(steps["start"], steps["end"].shift(fill_value=2**62))
    return intersect(union(since + LONG_GAP_NS, np.minimum(first, steps["end"])), span)


def waits_of(capture: Capture, scope: Scope, process: int) -> pd.DataFrame:
    """The calls in which a launching thread waited, each with the `direction`, `bytes` and `pageable` of its copy.

    torch's blocking copies are an asynchronous copy and then a synchronization, which takes on that copy's columns.
    """
    waits, launches, span = capture.waits, capture.launches, host_span(scope, process)
    threads = launches.loc[launches["process"] == process, "thread"].unique()
    waits = waits[(waits["process"] == process) & waits["thread"].isin(threads) & contains(span, waits["start"])]
    if scope.calls is not None:
        waits = scope.calls.counted_work(waits.assign(launched=waits["start"]))
    copies = capture.copies[(capture.copies["process"] == process) & (capture.copies["correlation"] > 0)]
    details = copies.drop_duplicates("correlation")[["correlation", "direction", "bytes", "pageable"]]
    waits = waits.merge(details, on="correlation", how="left").sort_values(["thread", "start"], ignore_index=True)
    waits["end"] = np.maximum(waits["end"], waits["start"])

    before, issued = waits.shift(), np.sort(launches.loc[launches["process"] == process, "start"], kind="stable")
    follows = (
        waits["sync"]
        & waits["direction"].isna()
        & before["sync"].eq(False)
        & (before["thread"] == waits["thread"])
        & before["direction"].isin(["h2d", "d2h"])
        & (np.diff(np.searchsorted(issued, waits["start"], side="right"), prepend=0) == 0)  # No launch in between.
    )
    for column in ("direction", "bytes", "pageable"):
        waits[column] = waits[column].where(~follows, before[column])
    waits["bulk_pageable"] = (waits["pageable"] == 1) & (waits["bytes"] >= BULK_BYTES)
    blocking: pd.Series[bool] = waits["sync"] | (waits["pageable"] == 1) | follows.shift(-1, fill_value=False)
    return waits[blocking]


def long_gaps(gaps: Intervals) -> Intervals:
    return gaps[gaps[:, 1] - gaps[:, 0] >= LONG_GAP_NS]


def bulk_copies(copies: pd.DataFrame) -> pd.DataFrame:
    """The copies between host and GPU that are large, or of unknown size."""
    large = (copies["bytes"] >= BULK_BYTES) | (copies["bytes"] < 0)
    return copies[large & copies["direction"].isin(["h2d", "d2h"])]
