"""From the summaries of a job's ranks to one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from stepsight.analysis.ranks.blame import blame
from stepsight.analysis.ranks.straggler import find_straggler, start_skew_ms, suspect
from stepsight.summary import Summary
from stepsight.summary.ranks import Rank, Ranks, name_ranks

_NOTED_SKEW = 0.05  # Of the window.
_MAX_ENDINGS = 4

_S = TypeVar("_S", bound=Summary)


def merge_ranks(parts: Sequence[_S], missing: Sequence[int] = ()) -> _S:
    """Parts with no `ranks` are left out. The result's other figures are the lowest rank's."""
    groups = sorted(((part.ranks, part) for part in parts if part.ranks), key=lambda pair: pair[0].rows[0].rank)
    first, lowest = groups[0]
    by_rank = {row.rank: row for ranks, _ in reversed(groups) for row in ranks.rows}
    rows = [by_rank[rank] for rank in sorted(by_rank)]
    absent = {*missing, *(rank for ranks, _ in groups for rank in ranks.missing)} - {row.rank for row in rows}
    own = lowest.findings if len(first.rows) == 1 else first.own_findings
    world_size = next((ranks.world_size for ranks, _ in groups if ranks.world_size), None)
    merged = Ranks(world_size, rows, straggler=None, missing=sorted(absent), summed=first.summed)
    summary = replace(lowest, ranks=merged, findings=own)

    # Each profiler slows its rank by an amount of its own, so only ranks with the same one can be compared.
    tool = Counter(row.tool for row in rows).most_common(1)[0][0]
    alike = [row for row in rows if row.tool == tool]
    skew_ms = start_skew_ms(rows[0], rows)
    if len(rows) > 1:
        merged.own_findings = own
        merged.straggler = blame(summary, rows[0], find_straggler(alike), skew_ms)
    merged.notes = _notes(summary, merged, alike, skew_ms)
    summary.notes = merged.notes + [note for note in lowest.notes if note not in first.notes]
    return summary


def _notes(summary: Summary, ranks: Ranks, alike: list[Rank], skew_ms: float) -> list[str]:
    rows, notes = ranks.rows, []
    if ranks.missing:
        notes.append(
            f"No window came from {name_ranks(ranks.missing)}. A missing rank may be dead or stuck, or may not run "
            "stepsight or share this out_dir. `stepsight summarize` merges windows that were left elsewhere."
        )
    if ranks.summed:
        notes.append(f"The figures outside the table of ranks are of all the processes in {summary.source.file}.")
    elif len(rows) > 1 or rows[0].rank:
        notes.append(f"The figures outside the table of ranks are rank {rows[0].rank}'s.")
    if len(rows) > 1 and (unseen := (ranks.world_size or 0) - len(rows) - len(ranks.missing)) > 0:
        notes.append(f"{unseen} of {ranks.world_size} ranks are not in this summary, and a straggler could be one.")
    cut_short = [row for row in rows if row.ended not in (None, rows[0].ended)]
    notes += [f"Rank {row.rank}: {row.ended}" for row in cut_short[:_MAX_ENDINGS]]
    if unlike := [row.rank for row in rows if row.tool != alike[0].tool]:
        notes.append(
            f"Another profiler recorded {name_ranks(unlike)}, which the search for a straggler therefore leaves out."
        )
    if len(rows) == 1 and not ranks.missing and rows[0].rank == 0 and ranks.world_size:
        notes.append(f'This is rank 0 of {ranks.world_size}. To look for a straggler, record more: ranks="all".')
    elif untraced := [row.rank for row in rows if row.communication_ms is None]:
        notes.append(
            f"No collective was traced on {name_ranks(untraced)}, so work and communication are unknown there: nsys "
            "traces only NCCL, and torch.profiler also traces gloo. Only a rank that is late for the backward pass "
            "can then be named."
        )
    if ranks.straggler is None and (found := suspect(alike)):
        notes.append(
            f"Rank {found[0]} works {found[1]:.1f} ms longer per step than a typical rank, but these steps don't show "
            "that it holds the others back. Raise count to tell a straggler from noise."
        )
    if skew_ms > _NOTED_SKEW * (summary.window_ms or 0):
        notes.append(
            f"The first step holds {skew_ms:.1f} ms of waiting for a rank whose recording began later. It is in the "
            "step time, but in no finding."
        )
    return notes
