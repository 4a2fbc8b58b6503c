"""From a capture to its summary, with a row for each rank that it holds."""

from __future__ import annotations

import re
from contextlib import suppress

from stepsight.analysis import analyse_with_scope, conclude
from stepsight.analysis.merge import merge_counters
from stepsight.analysis.ranks import merge_ranks
from stepsight.analysis.ranks.row import rank_row
from stepsight.analysis.ranks.split import CaptureRanks, without
from stepsight.errors import StepsightError
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.ranks import Ranks

ASSUMED = "The capture does not give its processes' ranks, so they are numbered in the order of their GPUs."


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
        return without(capture, others) if others else capture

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
