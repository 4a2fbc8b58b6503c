"""The parts of a rule: the `Facts` that it is given, the `Claim` that it gives back, and its declaration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stepsight.analysis.findings.losses import Losses
from stepsight.analysis.findings.pauses import Pauses
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.job import Job
from stepsight.analysis.model.workload import Workload
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.figures import Evidence, Kernel
from stepsight.summary.formats import as_size, as_time, per_unit

Cause = Literal["kernels", "copies", "communication", "input", "pause", "host"]


@dataclass(frozen=True)
class Rule:
    """One kind of finding. A module lists its own in `RULES`."""

    id: str
    find: Callable[[Facts], Claim | None]  # Called for every capture, whatever the tool.
    cause: Cause | None = None  # What loses the time. A straggler's finding takes over time from the same cause.
    needs_ncu: bool = False  # If so, it is compared only where both runs have Nsight Compute's counters.
    needs_operators: bool = False  # Likewise, for torch's operators.


@dataclass(kw_only=True)
class Claim:
    """What a rule found. It becomes a `Finding` if its gain is large enough."""

    title: str
    lost_ms: float  # What the fix could win back, over the window.
    message: str
    fix: str
    evidence: Evidence = field(default_factory=dict)  # Times and counts are over the window.
    always_shown: bool = False  # However small its gain is.
    gpu_only: bool = False  # The fix shortens only the GPU's work, so the gain ends where the host becomes the limit.
    saving: Saving | None = None  # For a fix that shortens kernels: which ones. That tells which gains overlap.

    @property
    def rare_ms(self) -> float:
        """The part of the gain that is in a gap which the unprofiled steps missed. It comes on top of their time."""
        return float(self.evidence.get("rare_ms", 0))


@dataclass
class Facts:
    """What is known of a window, and helpers that word its totals per step."""

    summary: Summary
    job: Job = field(default_factory=Job)
    # Both are None from ncu alone.
    capture: Capture | None = None  # All of it, with the window's detail and whatever else is outside the steps.
    scope: Scope | None = None
    losses: Losses | None = None  # None where there is no GPU timeline: from ncu alone, or with no GPU activity.
    pauses: Pauses | None = None  # None from ncu alone.
    work: Workload | None = None  # None with no GPU activity.

    @property
    def counted(self) -> Capture | None:
        """The rows of the capture that the summary counts. None where there is no GPU timeline."""
        return None if self.scope is None or self.losses is None else self.scope.counted

    @property
    def kernel_scale(self) -> float:
        """From summed kernel time to one GPU's time: kernels overlap, and there may be several GPUs."""
        return 1 if self.losses is None else self.losses.kernel_scale

    @property
    def serving(self) -> bool:
        return self.summary.serving is not None

    def paused_ms(self, kind: str) -> float:
        """What one kind of pause costs: the GPU's idle time or, with no GPU timeline, the host's own time."""
        if self.losses is not None:
            return self.losses.paused_ms[kind]
        return 0 if self.pauses is None else self.pauses.host_ms(kind)

    def time(self, total_ms: float) -> str:
        return as_time(self.summary.per_step(total_ms)) + per_unit(self.summary)

    def size(self, total: float) -> str:
        return as_size(self.summary.per_step(total)) + per_unit(self.summary)

    def count(self, total: float, noun: str) -> str:
        number = f"{self.summary.per_step(total):,.1f}".removesuffix(".0")
        return f"{number} {noun if number == '1' else noun + 's'}{per_unit(self.summary)}"

    def profiler_caveat(self) -> str:
        """A sentence for a gain in idle time, with a space before it. Empty if the profiler added none."""
        if self.losses is None or self.losses.profiler_ms is None:
            return " Part of the gain may be profiler overhead, which was not measured."
        if self.losses.profiler_ms > 0.01 * self.losses.unprofiled_ms:
            return f" The gain leaves out profiler overhead of {self.time(self.losses.profiler_ms)}."
        return ""


def time_of(rows: list[Kernel]) -> float:
    return sum(row.ms or 0 for row in rows)


def code(text: str) -> str:
    """A user's text, marked as code."""
    return f"""`{text.replace("`", "'")[:160]}`"""
