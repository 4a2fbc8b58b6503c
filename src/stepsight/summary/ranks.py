"""A distributed job's ranks, side by side."""

from __future__ import annotations

from msgspec import Struct


class Rank(Struct):
    """Times are per step."""

    rank: int
    step_ms: float | None
    work_ms: float | None  # The step, less the time in which the rank only communicated or waited for the others.
    communication_ms: float | None
    exposed_communication_ms: float | None
    gpu_busy_pct: float | None


class Ranks(Struct):
    world_size: int | None
    rows: list[Rank]
    straggler: int | None
    missing: list[int]  # Chosen for profiling, but their windows never came.
