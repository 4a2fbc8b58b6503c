"""One unit for all the figures in a row of a comparison, so that they can be read against each other."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.summary.formats import NOT_MEASURED


class Unit(NamedTuple):
    """A unit, its size in that of the stored figure, and the decimals that are shown."""

    name: str
    size: float
    decimals: int
    least: float = 1  # A row with fewer of this unit takes the next.

    def show(self, value: float | None) -> str:
        return NOT_MEASURED if value is None else f"{value / self.size:.{self.decimals}f} {self.name}"


# Each has the largest first.
TIMES = (Unit("ms", 1, 2, least=0.1), Unit("µs", 1e-3, 1))
SIZES = (Unit("GiB", 2**30, 1), Unit("MiB", 2**20, 1), Unit("KiB", 2**10, 1), Unit("B", 1, 0))
FLOPS = (
    Unit("PFLOP", 1e15, 1),
    Unit("TFLOP", 1e12, 1),
    Unit("GFLOP", 1e9, 1),
    Unit("MFLOP", 1e6, 1),
    Unit("FLOP", 1, 0),
)


def unit_for(units: tuple[Unit, ...], before: float | None, after: float | None) -> Unit:
    """The unit that suits the larger of the two."""
    larger = max(abs(before or 0), abs(after or 0))
    return next((unit for unit in units if larger >= unit.least * unit.size), units[-1])


def from_to(before_ms: float, after_ms: float) -> str:
    unit = unit_for(TIMES, before_ms, after_ms)
    return f"{unit.show(before_ms)} to {unit.show(after_ms)}"
