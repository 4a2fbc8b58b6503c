"""How a window's steps differ from each other."""

from __future__ import annotations

import zlib

from msgspec import Struct


class Spread(Struct):
    """What a comparison needs to tell noise from change.

    Errors are standard errors, in percent of their figure. Where one is missing, it is not known.
    """

    step_ms: list[float] = []  # Or calls' latencies. A long window is thinned to means of runs, or evenly spaced calls.
    optimizer_steps: int | None = None  # The steps in which an optimizer ran, if any is marked.
    degrees_of_freedom: int = 0
    step_error_pct: float | None = None  # Of the mean step, or of the median latency.
    baseline_degrees_of_freedom: int = 0
    baseline_error_pct: float | None = None  # Of the same with no profiler.
    host_error_pct: dict[str, float] = {}  # By phase.
    gpu_error_pct: dict[str, float] = {}  # By phase.
    copy_error_pct: dict[str, float] = {}  # By phase.
    outside_phases_ms: float | None = None  # The host's time in steps but in no phase, over the window.
    outside_phases_error_pct: float | None = None
    kernel_error_pct: dict[str, float] = {}  # By `kernel_key`.


def kernel_key(name: str) -> str:
    """Full names run to thousands of characters, and the kernel table already has them."""
    return f"{zlib.crc32(name.encode(errors='replace')):08x}"
