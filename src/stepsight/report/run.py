"""A whole run as text: the closing message, and what `stepsight summarize` shows of a run-*.json."""

from __future__ import annotations

from msgspec.structs import asdict

from stepsight.summary.formats import as_duration, as_ms, plural, printable
from stepsight.summary.run import Run, Stall

_CLOSING_STALLS = 3


def closing_text(run: Run) -> str:
    """A few lines."""
    parts = [f"{name} {_share(run, seconds)}" for name, seconds in _parts(run) if seconds >= run.wall_s / 2000]
    if run.stepsight_s >= run.wall_s / 100:
        parts[-1] += f" (stepsight's own work {_share(run, run.stepsight_s)})"
    lines = [f"{_headline(run)}: {', '.join(parts)}."]
    lines += [f"  Stall at {_stall(each)}" for each in run.stalls[:_CLOSING_STALLS]]
    lines += [f"  {note}" for note in run.notes]
    return "\n".join(map(printable, lines))


def run_text(run: Run) -> str:
    """All of it."""
    lines = [f"Run of {run.started}: {_headline(run)}"]
    if run.step_ms is not None:
        lines.append(f"A typical step takes {as_ms(run.step_ms)}.")
    lines += ["", "Where the time went"]
    rows = [*_parts(run), ("  warm-up", run.warm_up_s), ("  stepsight", run.stepsight_s)]
    lines += [f"  {name:<12}{as_duration(seconds):>10}{_share(run, seconds):>8}" for name, seconds in rows]
    lines += ["", "Worst stalls" if run.stalls else "No stalls."]
    lines += [f"  {_stall(each)}" for each in run.stalls]
    if run.notes:
        lines += ["", "Notes", *(f"  {note}" for note in run.notes)]
    return "\n".join(map(printable, lines))


def _headline(run: Run) -> str:
    text = f"{run.steps:,} {plural('step', run.steps)} in {as_duration(run.wall_s)}"
    if not run.finished:
        return f"{text} so far (the job is still running, or was killed)"
    return f"{text}, ended by {run.error}" if run.error else text


def _parts(run: Run) -> list[tuple[str, float]]:
    return list(asdict(run.time).items())


def _share(run: Run, seconds: float) -> str:
    return f"{seconds / run.wall_s if run.wall_s else 0:.1%}"


def _stall(stall: Stall) -> str:
    place = f" ({stall.line})" if stall.line and stall.line not in stall.cause else ""
    return f"step {stall.step}: {as_duration(stall.ms / 1e3)}, {stall.cause}{place}"
