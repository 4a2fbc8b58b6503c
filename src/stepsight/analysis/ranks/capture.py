"""From a capture to its summary, with a row for each rank that it holds. An nsys report can hold all of a node's."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

from stepsight import markers
from stepsight.analysis import analyse_with_scope, conclude
from stepsight.analysis.counters import merge_counters
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.ranks import merge_ranks
from stepsight.analysis.ranks.row import rank_row
from stepsight.errors import StepsightError
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.tables import Capture, rows_named
from stepsight.summary import Summary
from stepsight.summary.ranks import Ranks

ASSUMED = "The capture does not give its processes' ranks, so they are numbered in the order of their GPUs."
_IN_NAME = re.compile(
    r"(?<![a-z])(?:global_?)?(?<!local_)(?<!local-)(?<!node_)rank[-_= ]?(\d{1,7})(?:of(\d{1,7}))?", re.I
)


class CaptureRanks(NamedTuple):
    """The ranks in a capture, each with its process."""

    processes: dict[int, int | None]  # By rank, in order. None stands for the whole capture.
    world_size: int | None = None
    assumed: bool = False  # Nothing in the capture gives the ranks, so they are numbered by their GPUs.


def ranks_in(capture: Capture, name: str) -> CaptureRanks:
    if found := _marked(capture):
        return found
    if capture.rank is not None:
        return CaptureRanks({capture.rank: None}, capture.world_size)
    kernels = capture.kernels
    if kernels["process"].nunique() > 1:
        collectives = kernels[rows_named(kernels, is_communication)]
        if len(devices := collectives.groupby("process")["device"].min().sort_values(kind="stable")) > 1:
            return CaptureRanks(dict(enumerate(map(int, devices.index))), assumed=True)
    if in_name := _IN_NAME.search(name):
        return CaptureRanks({int(in_name[1]): None}, int(in_name[2]) if in_name[2] else None)
    return CaptureRanks({})


def _marked(capture: Capture) -> CaptureRanks | None:
    own = capture.ranges[capture.ranges["own"]]
    marks = own[rows_named(own, lambda name: name.partition(" ")[0] in (markers.WINDOW, markers.RANK))]
    processes, world_size = {}, None
    for name, process in zip(marks["name"], marks["process"], strict=True):
        facts = markers.window_facts(name)
        if (rank := markers.fact(facts, "rank", int)) is not None:
            processes[rank], world_size = int(process), markers.fact(facts, "world_size", int)
    if len(processes) == 1:
        return CaptureRanks(dict.fromkeys(processes), world_size)
    return CaptureRanks(dict(sorted(processes.items())), world_size) if processes else None


def summarize_capture(
    capture: Capture,
    name: str,
    members: CaptureRanks,
    *,
    whole: bool,
    pattern: re.Pattern[str] | None,
    ncu: tuple[Counters, str] | None,
) -> Summary:
    """`ncu` holds counters to merge in, and the names of their files."""

    def part(rank: int) -> Capture:
        others = [process for each, process in members.processes.items() if each != rank]
        return capture.without(others) if others else capture

    ranks = list(members.processes)
    split = len(ranks) > 1 and not (whole or members.assumed)  # Or else the figures are those of the whole file.
    while True:  # The figures are of the lowest rank that has any: a rank that died may have left no whole step.
        shown = part(ranks[0]) if split else capture
        try:
            summary, scope = analyse_with_scope(shown, name, whole, pattern)
            break
        except StepsightError:
            if not split or len(ranks) == 1:
                raise
            del ranks[0]
    if ncu is not None:
        merge_counters(summary, scope.counted.kernels, *ncu)
    conclude(shown, scope, summary)
    if not ranks or members.world_size == 1 or scope.calls is not None:
        return summary

    rows = [rank_row(ranks.pop(0), shown, scope, summary)] if split or len(ranks) == 1 else []
    summed = not rows
    for rank in ranks:
        with suppress(StepsightError):
            own_capture = part(rank)
            own, own_scope = analyse_with_scope(own_capture, name, whole, pattern)
            rows.append(rank_row(rank, own_capture, own_scope, own))
    if not rows:
        return summary
    if members.assumed:
        summary.notes.append(ASSUMED)
    summary.ranks = Ranks(
        members.world_size, rows, own_findings=summary.findings, summed=summed, straggler=None, missing=[]
    )
    return merge_ranks([summary])
