"""A distributed job's ranks, side by side."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from stepsight.summary.figures import Finding

_MAX_RUNS = 12


class StepTimes(Struct):
    """A rank's steps one by one, on its GPU's clock where it has one. A long window gives its first steps."""

    numbers: list[int] | None
    step_ms: list[float]
    wait_ms: list[float] | None  # Exposed communication or, where none is traced, the time that could hold it.


class Rank(Struct):
    """One row of the table of ranks. Times are per step."""

    rank: int
    step_ms: float | None
    work_ms: float | None  # The step, less the time in which the rank only communicated or waited for the others.
    communication_ms: float | None
    exposed_communication_ms: float | None
    gpu_busy_pct: float | None
    tool: str | None = None
    kernel_ms: float | None = None  # The part of the work in which the GPU computed.
    host_ms: dict[str, float] = {}  # The rest of the work, by the phase that the host was in. "" is no phase.
    gpu_ms: dict[str, float] = {}  # Its kernels, less the communication, by the phase that launched them.
    laps: StepTimes | None = None
    ended: str | None = None  # Why its window was cut short.


class Ranks(Struct):
    """The ranks that were recorded, and which of them holds the others back."""

    world_size: int | None
    rows: list[Rank]
    straggler: int | None
    missing: list[int]  # Chosen for profiling, but their windows never came.
    summed: bool = False  # The summary's other figures are of a whole file of several ranks, not of the lowest.
    # What a later merge has to undo: the notes that this one added, and the findings as they were before it.
    notes: list[str] = []
    own_findings: list[Finding] | None = None


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 4-7"."""
    runs: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    named = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MAX_RUNS]]
    text = f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(named)}"
    more = sum(map(len, runs[_MAX_RUNS:]))
    return f"{text} and {more} more" if more else text
