"""What a rule is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepsight.readers.tables import Capture
from stepsight.summary import Kernel, Summary
from stepsight.summary.formats import as_size, as_time, per_unit


@dataclass
class Claim:
    id: str
    title: str
    lost_ms: float
    message: str
    fix: str
    evidence: dict[str, float | int | str] = field(default_factory=dict)  # Times and counts are over the window.
    always: bool = False  # Shown however small it is.
    needs_slack: bool = False  # It shortens the GPU's work and not the host's.


@dataclass
class Facts:
    summary: Summary
    counted: Capture | None  # None from ncu alone.
    kernel_scale: float  # From summed kernel time to a GPU's time: kernels overlap, and there may be several GPUs.

    @property
    def serving(self) -> bool:
        return self.summary.serving is not None

    def time(self, total_ms: float) -> str:
        return as_time(self.summary.per_step(total_ms)) + per_unit(self.summary)

    def size(self, total: float) -> str:
        return as_size(self.summary.per_step(total)) + per_unit(self.summary)

    def count(self, total: float, one: str, many: str = "") -> str:
        number = f"{self.summary.per_step(total):,.1f}".removesuffix(".0")
        return f"{number} {one if number == '1' else many or one + 's'}{per_unit(self.summary)}"


def time_of(rows: list[Kernel]) -> float:
    return sum(row.ms or 0 for row in rows)


def code(text: str) -> str:
    """A user's text, marked as code."""
    return f"""`{text.replace("`", "'")[:160]}`"""
