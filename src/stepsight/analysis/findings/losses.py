"""Gives each stretch in which a GPU did no useful work to one cause, and subtracts the profiler's overhead."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd

from stepsight.analysis.breakdown import Parts
from stepsight.analysis.findings.bulk import bulk_copies
from stepsight.analysis.findings.gaps import cut_gaps
from stepsight.analysis.findings.host_time import host_span, input_time, waits_of
from stepsight.analysis.findings.pauses import ALLOCATING, KINDS, Pauses
from stepsight.analysis.intervals import Intervals, covering, elapsed, intersect, length, overlap, subtract, union
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.queue import LAUNCH_NS, long_gaps
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture
from stepsight.summary import Summary

# How much recording slows the CPU's work in a step, without operators and with them. See docs/methods.md.
_HOST_SLOWDOWN, _HOST_SLOWDOWN_WITH_OPERATORS = 1.5, 1.8


@dataclass
class Losses:
    """A GPU's lost time by cause, in ms over the window and as a mean over the GPUs. The first seven never overlap."""

    input_ms: float
    pageable_ms: float
    exposed_copy_ms: float
    communication_ms: float
    paused_ms: dict[str, float]  # For each of `pauses.KINDS`.
    sync_ms: float
    launch_ms: float

    starved_ms: float  # Idle for want of a launch, as recorded.
    unseen_ms: float  # Idle while the host, or work that it had launched, waited for the GPU.
    one_off_ms: float  # Idle in pauses that other steps don't have, which no finding gets.
    exposed_copy_pct: float  # The share of pinned copies' time that no kernel hid.
    profiler_ms: float | None  # What was taken out as the profiler's own. None with no baseline.
    unprofiled_ms: float  # The window without it.
    doubtful_ms: float  # With no baseline, the idle time that the profiler could have caused. Else 0.
    slack_ms: float  # How much shorter the GPU's work can get before the host is the limit.
    kernel_scale: float
    waits: pd.DataFrame
    processes: int
    gaps: dict[int, Intervals]  # The starved time, by process.

    @cached_property
    def share_in_long_gaps(self) -> float:
        """Of the starved time."""
        gaps = self.gaps.values()
        return sum(length(long_gaps(each)) for each in gaps) / max(sum(map(length, gaps)), 1)


def find_losses(capture: Capture, scope: Scope, summary: Summary, parts: dict[int, Parts], pauses: Pauses) -> Losses:
    total: Counter[str] = Counter()
    waits, gaps = {}, {}
    for device, cut in parts.items():
        own = pd.concat([rows.loc[rows["device"] == device, "process"] for rows in scope.counted.work])
        process = int(own.mode().iloc[0]) if len(own) else next(iter(scope.host), 0)
        every_wait = waits_of(capture, scope, process)
        waits[process] = every_wait[~every_wait["start"].isin(pauses.allocations["start"])]  # cudaFree waits too.
        times, gaps[process] = _on_one_gpu(capture, pauses, cut, device=device, process=process, waits=waits[process])
        total.update(times)
    mean = Counter({key: ns / len(parts) / 1e6 for key, ns in total.items()})

    # The profiler slows the host and leaves kernels be, so the unprofiled step says how much waiting is real.
    unprofiled = _unprofiled_ms(summary, mean["open"])
    room = math.inf if unprofiled is None else max(unprofiled - mean["working"] - mean["unseen"], 0)
    real = {}
    for cause in ("staging", *KINDS, "input", "communication", "starved"):
        real[cause] = min(mean[cause], room)
        room -= real[cause]
    # With no synchronization the host would be ahead by the time that it waited, and no more.
    by_copies = min(real["starved"], mean["copy_waits"])
    by_frees = min(real["starved"] - by_copies, mean["free_waits"])
    by_syncs = min(real["starved"] - by_copies - by_frees, mean["sync_waits"])
    real[ALLOCATING] += by_frees
    whole = mean["open"] if unprofiled is None else min(unprofiled, mean["open"])
    scale = min(whole / mean["working"], 1) if mean["working"] else 1
    launch = real["starved"] - by_copies - by_frees - by_syncs

    if unprofiled is not None and launch > 0.1 * whole:
        # The host sets the pace, so that is its time.
        host = whole - mean["copy_waits"] - mean["free_waits"] - mean["sync_waits"]
    else:
        slowdown = _HOST_SLOWDOWN_WITH_OPERATORS if capture.traces_operators else _HOST_SLOWDOWN
        unslowed = mean["input_phase"] + mean["pausing"]
        host = unslowed + (mean["host"] - unslowed) / slowdown
    kernel_ms = sum(row.ms or 0 for row in summary.kernel_rows if not is_communication(row.name))
    return Losses(
        input_ms=real["input"],
        pageable_ms=mean["pageable"] * scale + real["staging"] + by_copies,
        # Only as much copying can be hidden as there is compute. Past that, the gain is in halving the bytes.
        exposed_copy_ms=max(min(mean["pinned"], mean["computing"]), mean["pinned"] / 2) * scale,
        communication_ms=real["communication"],
        paused_ms={kind: real[kind] for kind in KINDS},
        sync_ms=by_syncs,
        launch_ms=launch,
        starved_ms=mean["starved"],
        unseen_ms=mean["unseen"],
        one_off_ms=mean["one_off"],
        exposed_copy_pct=100 * mean["pinned"] / (mean["all_pinned"] or 1),
        profiler_ms=None if unprofiled is None else max(mean["open"] - whole - mean["one_off"], 0),
        unprofiled_ms=whole,
        doubtful_ms=max(mean["host"] - host, 0) if unprofiled is None else 0,
        slack_ms=math.inf if scope.step_ranges is None else max(whole - host, 0),
        kernel_scale=scale * min(mean["computing"] / kernel_ms, 1 / len(parts)) if kernel_ms else 0,
        waits=pd.concat(waits.values()),
        processes=len(waits),
        gaps=gaps,
    )


def _unprofiled_ms(summary: Summary, open_ms: float) -> float | None:
    if (serving := summary.serving) is not None:
        before, during = serving.unprofiled_p50_ms, serving.latency.p50_ms
        return open_ms * before / during if before and during and serving.baseline_is_alike is not False else None
    steps = summary.steps
    return steps.baseline_ms * steps.count if steps.baseline_ms and steps.count else None


def _on_one_gpu(
    capture: Capture, pauses: Pauses, cut: Parts, *, device: int, process: int, waits: pd.DataFrame
) -> tuple[dict[str, int], Intervals]:
    """Nanoseconds by cause, and the gaps that are left for synchronizations and launches to explain."""
    scope = pauses.scope
    span = host_span(scope, process)
    copies = scope.counted.copies
    bulk = bulk_copies(copies[copies["device"] == device])
    pageable = intersect(cut.copy, covering(bulk[bulk["pageable"] == 1]))
    pinned = subtract(intersect(cut.copy, covering(bulk)), pageable)

    in_copies, in_syncs = covering(waits[waits["bulk_pageable"]]), covering(waits[~waits["bulk_pageable"]])
    staging, unseen, starved = cut_gaps(capture, cut.idle, waits, device=device, process=process)
    paused = pauses.spans(process)
    unpaused = reduce(subtract, paused.values(), span)
    gaps = intersect(starved, unpaused)
    fetching = intersect(input_time(scope, process, span), unpaused)
    for_input, gaps = intersect(gaps, fetching), subtract(gaps, fetching)

    launches = capture.launches[capture.launches["process"] == process]
    held_up = union(launches["start"] + LAUNCH_NS, launches["end"])  # By a full queue.
    busy = subtract(span, cut.idle)
    active = span if scope.calls is not None else scope.window
    computing = sum(overlap(part, active) for part in (cut.tensor, cut.unknown, cut.other))
    frees = pauses.allocations[pauses.allocations["frees"] & (pauses.allocations["process"] == process)]
    in_frees = intersect(covering(frees), busy)
    pausing = sum(pauses.recurring_ns(kind, subtract(spans, in_frees), process) for kind, spans in paused.items())
    recurring = {kind: pauses.recurring_ns(kind, intersect(starved, spans), process) for kind, spans in paused.items()}
    return {
        **recurring,
        "one_off": max(overlap(starved, span) - overlap(starved, unpaused) - sum(recurring.values()), 0),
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
        "sync_waits": overlap(subtract(in_syncs, unseen), span),
        "free_waits": pauses.recurring_ns(ALLOCATING, in_frees, process),
        "unseen": length(unseen),
        "input_phase": length(fetching),
        "pausing": pausing,
        "host": pausing + length(reduce(subtract, (in_copies, in_syncs, intersect(held_up, busy)), unpaused)),
    }, gaps


def _steady_state_ns(idle: Intervals, scope: Scope, process: int) -> int:
    """A window can begin on a drained GPU, so its first step counts for no more than the worst of the others."""
    steps = scope.step_ranges
    if steps is None or len(ends := steps.loc[steps["process"] == process, "end"].to_numpy()) < 2:
        return length(idle)
    by_step = np.diff(elapsed(idle, ends), prepend=0)
    return int(by_step[1:].sum() + min(by_step[0], by_step[1:].max()))
