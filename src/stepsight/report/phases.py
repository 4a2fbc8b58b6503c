"""The table of phases, with the rows that make its columns add up."""

from __future__ import annotations

from stepsight.report.tables import Table, bars_of
from stepsight.summary import Summary
from stepsight.summary.figures import Phase
from stepsight.summary.formats import OUTSIDE_PHASES, as_ms, per_unit

_Times = list[float | None]  # On the CPU, in kernels and in copies.
_Row = tuple[str, _Times]

_LEAST_MS = 0.005  # Less would show as 0.00.


def phase_table(summary: Summary, most: int) -> Table:
    served = summary.serving
    rows = [(name, _times(summary, phase)) for name, phase in (served or summary).phases.items()]
    if not rows:
        return Table([], [])
    shown = rows
    if len(rows) > most:
        hidden = rows[most - 1 :]
        shown = [*rows[: most - 1], (f"{len(hidden)} more phases", _sum(hidden))]
    footer = _closing_rows(summary, rows)
    return Table(
        header=["phases per call" if served else f"phases{per_unit(summary)}", "CPU", "kernels", "copies"],
        rows=[[name, *map(as_ms, times)] for name, times in shown],
        footer=[[name, *map(as_ms, times)] for name, times in footer],
        bars=bars_of([times for _, times in shown + footer], ["range", "other", "copy"]),
    )


def _closing_rows(summary: Summary, phases: list[_Row]) -> list[_Row]:
    """The time in no phase, what the phases count twice, and the total."""
    totals = (summary.serving or summary).phase_totals
    if totals is None:
        host_ms = summary.per_step(summary.spread.outside_phases_ms) if summary.spread else None
        return [] if host_ms is None else [(OUTSIDE_PHASES, [host_ms, None, None])]
    rows = [(OUTSIDE_PHASES, _times(summary, totals.outside))]
    nothing = None if totals.total.gpu_ms is None else 0.0
    waiting = _times(summary, Phase(totals.waiting_ms, nothing, nothing))
    if _shows(waiting):
        rows.append(("waiting for other calls" if summary.serving else "waiting for the GPU", waiting))
    total = _times(summary, totals.total)
    excess = [
        None if whole is None or summed is None else round(min(whole - summed, 0), 2) or 0.0
        for whole, summed in zip(total, _sum(phases + rows), strict=True)
    ]
    if _shows(excess):
        rows.append(("less the phases' overlap", excess))
    return [*rows, ("total, as profiled", total)]


def _times(summary: Summary, phase: Phase) -> _Times:
    """Per step. A server's phases are stored per call."""
    times = (phase.host_ms, phase.gpu_ms, phase.copy_ms)
    return [time if summary.serving else summary.per_step(time) for time in times]


def _sum(rows: list[_Row]) -> _Times:
    columns = zip(*(times for _, times in rows), strict=True)
    return [None if None in column else sum(column) for column in columns]


def _shows(times: _Times) -> bool:
    return any(abs(time or 0) >= _LEAST_MS for time in times)
