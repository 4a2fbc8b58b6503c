"""What every reader of Nsight Compute's files gives."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stepsight.summary.figures import Advice

Line = tuple[str, int, str | None]  # A source file, a line's number, and its text if the report holds it.

_ABOUT_THE_CAPTURE = ("PCSamplingData", "PMSamplingData")


@dataclass
class Launch:
    """One kernel launch that ncu measured."""

    name: str
    count: int = 1  # More in ncu's per-kernel summaries, whose metrics are means.
    grid: list[int] | None = None
    block: list[int] | None = None
    device: str | None = None
    capability: tuple[int, int] | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # By ncu's names. Times are in ns, and rates per second.
    advice: list[Advice] | None = None  # None where the file holds no rule's result.

    def add_rule(self, advice: Advice, *, actionable: bool) -> None:
        self.advice = self.advice or []
        if actionable and advice.rule not in _ABOUT_THE_CAPTURE:
            self.advice.append(advice)


@dataclass
class Counters:
    """The launches in one or more of ncu's files."""

    launches: list[Launch] = field(default_factory=list)
    samples: defaultdict[str, Counter[Line]] = field(default_factory=lambda: defaultdict(Counter))  # By kernel name.
    notes: list[str] = field(default_factory=list)

    def extend(self, other: Counters) -> None:
        self.launches += other.launches
        self.notes += other.notes
        for name, lines in other.samples.items():
            self.samples[name].update(lines)
