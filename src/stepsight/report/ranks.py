"""A job's ranks: their table, and what it shows."""

from __future__ import annotations

from statistics import median_low

from stepsight.report.tables import Table, bars_of
from stepsight.summary import Summary
from stepsight.summary.formats import as_ms, as_pct, per_unit, plural
from stepsight.summary.ranks import Rank, Ranks

_MAX_MISSING = 16


def rank_table(summary: Summary, most: int) -> Table:
    """The straggler comes first and then those with the most work, so that no cut or fold hides them."""
    every, straggler = (summary.ranks.rows, summary.ranks.straggler) if summary.ranks else ([], None)
    kept = sorted(every, key=lambda row: (row.rank != straggler, -round(row.work_ms or 0, 2)))[:most]
    times = [[row.step_ms, row.work_ms, row.exposed_communication_ms, row.communication_ms] for row in kept]
    rows = []
    for row, own in zip(kept, times, strict=True):
        name = f"rank {row.rank} (straggler)" if row.rank == straggler else f"rank {row.rank}"
        rows.append([name, *map(as_ms, own), as_pct(row.gpu_busy_pct)])
    title = f"ranks{per_unit(summary)}, as profiled"
    header = [title, summary.unit or "duration", "work", "exposed comm.", "all comm.", "GPU busy"]
    return Table(header, rows, len(every) - len(rows), bars=bars_of(times, ["range", "other", "communication"]))


def missing_ranks(summary: Summary) -> str:
    missing = summary.ranks.missing if summary.ranks else []
    named = ", ".join(map(str, missing[:_MAX_MISSING]))
    if len(missing) > _MAX_MISSING:
        named += f" and {len(missing) - _MAX_MISSING} more"
    return f"Missing: no window came from {plural('rank', len(missing))} {named}." if missing else ""


def whose_figures(summary: Summary) -> str:
    """Whom the figures outside the table of ranks describe. Empty for a job with no ranks."""
    if not (summary.ranks and summary.ranks.rows):
        return ""
    return "all ranks together" if summary.ranks.summed else f"rank {summary.ranks.rows[0].rank}"


def conclusion(ranks: Ranks, per: str) -> str:
    """Whether a rank holds the others back. `per` follows a time, as in " per step"."""
    work = {row.rank: row.work_ms for row in ranks.rows if row.work_ms is not None}
    if ranks.straggler is not None:
        text = f"Rank {ranks.straggler} is the straggler: the others wait for it."
        own = work.pop(ranks.straggler, None)
        if own is not None and work:
            text += f" It works {as_ms(own)}{per}, and a typical rank {as_ms(median_low(work.values()))}."
        return text
    if len(ranks.rows) < 2:
        return "It takes the windows of two ranks or more to find a straggler."
    if len(work) < 2:
        return "No straggler was found, but too little communication was traced to compare the ranks' work."
    among = " among the recorded ranks" if ranks.missing or len(ranks.rows) < (ranks.world_size or 0) else ""
    least, most = as_ms(min(work.values())), as_ms(max(work.values()))
    spread = f"Each works {most}" if least == most else f"They work from {least} to {most}"
    return f"No straggler was found{among}. {spread}{per}."


def communication_cost(rows: list[Rank], per: str) -> str:
    """What communication costs a typical rank. Empty where none was traced."""
    ordered = sorted(rows, key=lambda row: row.exposed_communication_ms or 0)
    typical = ordered[len(ordered) // 2] if ordered else None
    if not (typical and typical.exposed_communication_ms and typical.step_ms):
        return ""
    time, share = typical.exposed_communication_ms, typical.exposed_communication_ms / typical.step_ms
    return f"A typical rank spends {as_ms(time)}{per}, {as_pct(100 * share)} of its time, communicating or waiting."
