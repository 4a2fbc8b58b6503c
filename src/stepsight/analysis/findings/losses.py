"""Gives each stretch in which a GPU did no useful work to one cause, and subtracts the profiler's overhead."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepsight.analysis.breakdown import Parts
from stepsight.analysis.intervals import Intervals, contains, covering, intersect, length, overlap, subtract, union
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture
from stepsight.summary import Summary

LAUNCH_NS = 10_000  # About what one launch takes, on the host and on its way to the GPU.
# The most that a tool was seen to slow the host's share of a step.
_HOST_SLOWDOWN = {"torch": 1.8, "nsys": 1.3}
BULK_BYTES = 2**18  # A smaller copy costs its latency, not its bandwidth: it is a synchronization.
LONG_GAP_NS = 1_000_000  # Launches, and a framework's hooks between steps, leave shorter gaps.


@dataclass
class Losses:
    """A GPU's lost time by cause, in ms over the window and as a mean over the GPUs. The first six never overlap."""

    input_ms: float
    pageable_ms: float
    exposed_copy_ms: float
    communication_ms: float
    sync_ms: float
    launch_ms: float

    starved_ms: float  # Idle for want of a launch, as recorded.
    unseen_ms: float  # Idle while the host waited for the GPU.
    exposed_copy_pct: float  # The share of pinned copies' time that no kernel hid.
    profiler_ms: float | None  # What was taken out as the profiler's own. None with no baseline.
    unprofiled_ms: float  # The window without it.
    slack_ms: float  # How much shorter the GPU's work can get before the host is the limit.
    kernel_scale: float
    waits: pd.DataFrame
    processes: int
    gaps: dict[int, Intervals]  # The starved time, by process.


def find_losses(capture: Capture, scope: Scope, summary: Summary, parts: dict[int, Parts]) -> Losses:
    total: Counter[str] = Counter()
    waits, gaps = {}, {}
    for device, cut in parts.items():
        own = pd.concat([rows.loc[rows["device"] == device, "process"] for rows in scope.counted.work])
        process = int(own.mode().iloc[0]) if len(own) else next(iter(scope.host), 0)
        waits[process] = _waits_of(capture, scope, process)
        times, gaps[process] = _on_one_gpu(capture, scope, cut, device=device, process=process, waits=waits[process])
        total.update(times)
    mean = Counter({key: ns / len(parts) / 1e6 for key, ns in total.items()})

    # The profiler slows the host and leaves kernels be, so the unprofiled step says how much waiting is real.
    unprofiled = _unprofiled_ms(summary, mean["open"])
    room = math.inf if unprofiled is None else max(unprofiled - mean["working"], 0)
    real = {}
    for cause in ("staging", "input", "communication", "starved"):
        real[cause] = min(mean[cause], room)
        room -= real[cause]
    # With no synchronization the host would be ahead by the time that it waited, and no more.
    by_copies = min(real["starved"], mean["copy_waits"])
    by_syncs = min(real["starved"] - by_copies, mean["sync_waits"])
    whole = mean["open"] if unprofiled is None else min(unprofiled, mean["open"])
    scale = min(whole / mean["working"], 1) if mean["working"] else 1
    launch = real["starved"] - by_copies - by_syncs

    if unprofiled is not None and launch > 0.1 * whole:
        host = whole - mean["copy_waits"] - mean["sync_waits"]  # The host sets the pace, so that is its time.
    else:
        host = mean["input_phase"] + (mean["host"] - mean["input_phase"]) / _HOST_SLOWDOWN.get(capture.tool, 1)
    kernel_ms = sum(row.ms or 0 for row in summary.kernel_rows if not is_communication(row.name))
    return Losses(
        input_ms=real["input"],
        pageable_ms=mean["pageable"] * scale + real["staging"] + by_copies,
        # Only as much copying can be hidden as there is compute. Past that, the gain is in halving the bytes.
        exposed_copy_ms=max(min(mean["pinned"], mean["computing"]), mean["pinned"] / 2) * scale,
        communication_ms=real["communication"],
        sync_ms=by_syncs,
        launch_ms=launch,
        starved_ms=mean["starved"],
        unseen_ms=mean["unseen"],
        exposed_copy_pct=100 * mean["pinned"] / (mean["all_pinned"] or 1),
        profiler_ms=None if unprofiled is None else mean["open"] - whole,
        unprofiled_ms=whole,
        slack_ms=math.inf if scope.step_ranges is None else max(whole - host, 0),
        kernel_scale=scale * min(mean["computing"] / kernel_ms, 1 / len(parts)) if kernel_ms else 0,
        waits=pd.concat(waits.values()),
        processes=len(waits),
        gaps=gaps,
    )


def _unprofiled_ms(summary: Summary, open_ms: float) -> float | None:
    if (serving := summary.serving) is not None:
        before, during = serving.unprofiled_p50_ms, serving.latency.p50_ms
        return open_ms * before / during if before and during else None
    steps = summary.steps
    return steps.baseline_ms * steps.count if steps.baseline_ms and steps.count else None


def _on_one_gpu(
    capture: Capture, scope: Scope, cut: Parts, *, device: int, process: int, waits: pd.DataFrame
) -> tuple[dict[str, int], Intervals]:
    """Nanoseconds by cause, and the gaps that are left for synchronizations and launches to explain."""
    span = _host_span(scope, process)
    work = pd.concat([rows.loc[rows["device"] == device, ["start", "launched"]] for rows in capture.work])
    copies = scope.counted.copies
    bulk = bulk_copies(copies[copies["device"] == device])
    pageable = intersect(cut.copy, covering(bulk[bulk["pageable"] == 1]))
    pinned = subtract(intersect(cut.copy, covering(bulk)), pageable)

    in_copies, in_syncs = covering(waits[waits["bulk_pageable"]]), covering(waits[~waits["bulk_pageable"]])
    staging = intersect(cut.idle, in_copies)
    unseen = long_gaps(intersect(cut.idle, in_syncs))  # The host waits for work that the capture doesn't show.
    gaps = intersect(subtract(subtract(_starved(cut.idle, work), staging), unseen), span)
    fetching = _input_time(scope, process, span)
    for_input, gaps = intersect(gaps, fetching), subtract(gaps, fetching)

    launches = capture.launches[capture.launches["process"] == process]
    held_up = union(launches["start"] + LAUNCH_NS, launches["end"])  # By a full queue.
    busy = subtract(scope.window, cut.idle)
    active = span if scope.calls is not None else scope.window
    computing = sum(overlap(part, active) for part in (cut.tensor, cut.unknown, cut.other))
    return {
        "open": length(active),
        "computing": computing,
        "working": computing + overlap(cut.copy, active),
        "pageable": length(pageable),
        "pinned": length(pinned),
        "all_pinned": length(covering(bulk[bulk["pageable"] != 1])),
        "communication": length(cut.communication),
        "staging": length(staging),
        "input": _steady_state_ns(for_input, scope, process),
        "starved": _steady_state_ns(gaps, scope, process),
        "copy_waits": length(subtract(intersect(in_copies, busy), pageable)),
        "sync_waits": length(in_syncs) - length(unseen),
        "unseen": length(unseen),
        "input_phase": length(fetching),
        "host": length(subtract(subtract(subtract(span, in_copies), in_syncs), intersect(held_up, busy))),
    }, gaps


def _starved(idle: Intervals, work: pd.DataFrame) -> Intervals:
    """The gaps whose next work had not been launched when they began. The others are the GPU's own."""
    starts = work["start"].to_numpy()
    order = np.argsort(starts, kind="stable")
    starts, launched = starts[order], np.append(work["launched"].to_numpy()[order], np.iinfo("int64").max)
    tied = np.flatnonzero(starts[1:] == starts[:-1]) + 1  # Of work that starts together, the first launched counts.
    np.minimum.at(launched, np.searchsorted(starts, starts[tied]), launched[tied])
    return idle.compress(launched[np.searchsorted(starts, idle[:, 1])] > idle[:, 0] - LAUNCH_NS, axis=0)


def _steady_state_ns(idle: Intervals, scope: Scope, process: int) -> int:
    """A window begins on a drained GPU, so its first step counts for no more than the worst of the others."""
    steps = scope.step_ranges
    if steps is None or len(ends := steps.loc[steps["process"] == process, "end"].to_numpy()) < 2:
        return length(idle)
    edges = np.append(scope.window[0, 0], ends)
    spent = np.cumsum(np.column_stack([np.zeros(len(idle)), idle[:, 1] - idle[:, 0]]).ravel())
    by_step = np.diff(np.interp(edges, idle.ravel(), spent)) if len(idle) else np.zeros(len(ends))
    return int(by_step[1:].sum() + min(by_step[0], by_step[1:].max()))


def _host_span(scope: Scope, process: int) -> Intervals:
    """The window, less the ends of it in which only the GPU was still at work. For a server, the time in calls."""
    if scope.calls is not None:
        return intersect(covering(scope.calls.every), scope.window)
    if scope.step_ranges is None:
        return scope.window
    steps = scope.step_ranges[scope.step_ranges["process"] == process]
    runs = steps.groupby(np.searchsorted(scope.window[:, 0], steps["start"], side="right"))
    return union(runs["start"].min(), runs["end"].max())


def _input_time(scope: Scope, process: int, span: Intervals) -> Intervals:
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


def _waits_of(capture: Capture, scope: Scope, process: int) -> pd.DataFrame:
    """The calls in which a launching thread waited, each with the `direction`, `bytes` and `pageable` of its copy.

    torch's blocking copies are an asynchronous copy and then a synchronization, which takes on that copy's columns.
    """
    waits, launches, span = capture.waits, capture.launches, _host_span(scope, process)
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
