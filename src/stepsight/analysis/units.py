"""From nanoseconds to the summary's units."""

from __future__ import annotations

import pandas as pd


def ms(nanoseconds: float) -> float:
    return round(float(nanoseconds) / 1e6, 6)


def pct(part: float, whole: float) -> float | None:
    return round(100 * float(part) / float(whole), 4) if whole else None


def duration(rows: pd.DataFrame) -> int:
    """The rows' summed durations, whether or not they overlap."""
    return int((rows["end"] - rows["start"]).sum())


def round_up(value: int, unit: int) -> int:
    return (value + unit - 1) // unit * unit
