"""What the host was doing: fetching input, or waiting for the GPU, and in which call."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepsight.analysis.findings.bulk import BULK_BYTES, bulk_copies, in_one_burst
from stepsight.analysis.intervals import Intervals, contains, covering, elapsed, intersect, union
from stepsight.analysis.queue import LONG_GAP_NS
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture


def host_span(scope: Scope, process: int) -> Intervals:
    """The host's side of the window. For a server, the time in calls."""
    if scope.calls is not None:
        return intersect(covering(scope.calls.every), scope.window)
    return scope.host_window.get(process, scope.window)


def input_time(scope: Scope, process: int, span: Intervals) -> Intervals:
    """The phase `data`. With none, the time before a step's first launch, less what any loop spends there."""
    ranges = scope.counted.ranges
    data = ranges[(ranges["name"] == "data") & (ranges["process"] == process)]
    steps = scope.step_ranges if scope.calls is None else scope.calls.counted.assign(process=process)
    if len(found := intersect(covering(data), span)):
        return found
    if steps is None:
        return intersect(_before_batches(scope.counted, process), span)
    steps = steps[steps["process"] == process].sort_values("start")
    launches = np.concatenate([rows.loc[rows["process"] == process, "launched"] for rows in scope.counted.work])
    launches.sort(kind="stable")
    first = np.append(launches, np.iinfo("int64").max)[np.searchsorted(launches, steps["start"])]
    since = steps["start"] if scope.calls else np.minimum(steps["start"], steps["end"].shift(fill_value=2**62))
    return intersect(union(since + LONG_GAP_NS, np.minimum(first, steps["end"])), span)


def _before_batches(capture: Capture, process: int) -> Intervals:
    """With no steps to go by: the time between a kernel's launch and the upload of a batch that comes next."""
    copies = bulk_copies(capture.copies)
    batches = copies[(copies["direction"] == "h2d") & (copies["process"] == process)]
    if batches.empty or in_one_burst(batches, capture):
        return union([], [])
    launches = np.sort(capture.launches.loc[capture.launches["process"] == process, "start"], kind="stable")
    uploads = batches["launched"].to_numpy()
    last = np.searchsorted(launches, uploads) - 1
    return union(launches[last[last >= 0]] + LONG_GAP_NS, uploads[last >= 0])


def waits_of(capture: Capture, scope: Scope, process: int) -> pd.DataFrame:
    """The calls in which a launching thread waited, each with the `direction`, `bytes` and `pageable` of its copy.

    torch's blocking copies are an asynchronous copy and then a synchronization, which takes on that copy's columns.
    `waited` is how much of a call counts: a wait for work from before the window doesn't.
    """
    waits, launches, span = capture.waits, capture.launches, host_span(scope, process)
    threads = launches.loc[launches["process"] == process, "thread"].unique()
    inside = contains(span, waits["start"]) | contains(scope.host.get(process, span), waits["start"])
    waits = waits[(waits["process"] == process) & waits["thread"].isin(threads) & inside]
    if scope.calls is not None:
        waits = scope.calls.counted_work(waits.assign(launched=waits["start"]))
    copies = capture.copies[(capture.copies["process"] == process) & (capture.copies["correlation"] > 0)]
    details = copies.drop_duplicates("correlation")[["correlation", "direction", "bytes", "pageable"]]
    waits = waits.merge(details, on="correlation", how="left").sort_values(["thread", "start"], ignore_index=True)
    waits["end"] = np.maximum(waits["end"], waits["start"])
    waits["waited"] = elapsed(span, waits["end"].to_numpy()) - elapsed(span, waits["start"].to_numpy())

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
