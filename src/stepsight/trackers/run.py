"""A whole run's figures, stalls and notes, in no tracker's own form."""

from __future__ import annotations

from msgspec.structs import asdict

from stepsight.summary.run import Run
from stepsight.trackers.scalars import as_key, measured
from stepsight.trackers.tables import MAX_ROWS, Table


def run_scalars(run: Run, prefix: str) -> dict[str, float]:
    figures: dict[str, float | None] = {"wall_s": run.wall_s, "step_count": run.steps, "step_ms": run.step_ms}
    for part, seconds in asdict(run.time).items():
        figures[f"{part}_s"] = seconds
        figures[f"{part}_pct"] = round(100 * seconds / run.wall_s, 4) if run.wall_s else None
    if worst := max(run.stalls, key=lambda stall: stall.ms, default=None):
        figures |= {"worst_stall_ms": worst.ms, "worst_stall_step": worst.step}
    figures |= {f"{as_key(trend.name)}_change": trend.last - trend.first for trend in run.trends}
    return measured(figures, f"{prefix}/run")


def run_tables(run: Run) -> dict[str, Table]:
    """By their keys under the prefix. One that would be empty is left out."""
    stalls = [[each.step, each.ms, each.cause, each.part, each.line] for each in run.stalls[:MAX_ROWS]]
    found = {
        "run/stalls": Table(["step", "ms", "cause", "part", "line"], stalls),
        "run/notes": Table(["note"], [[note] for note in run.notes[:MAX_ROWS]]),
    }
    return {key: table for key, table in found.items() if table.data}
