"""Formats times, sizes and shares as text, for the findings, the reports and the trackers."""

from __future__ import annotations

from itertools import groupby

from stepsight.summary import Summary
from stepsight.summary.headline import is_unprofiled

NOT_MEASURED = "n/a"
OUTSIDE_PHASES = "outside any phase"
DIRECTIONS = {"h2d": "CPU to GPU", "d2h": "GPU to CPU", "d2d": "GPU to GPU"}


def as_ms(value: float | None) -> str:
    if value is None:
        return NOT_MEASURED
    return f"{value:.4f} ms" if 0.00005 <= value < 0.005 else f"{value:.2f} ms"


def as_time(ms: float | None) -> str:
    """For one launch, which can take microseconds."""
    return as_ms(ms) if ms is None or ms >= 1 else f"{ms * 1000:.1f} µs"


def as_duration(seconds: float) -> str:
    return _in_largest_unit(seconds * 1e3, {"h": 3_600_000, "min": 60_000, "s": 1000}, otherwise="{:.0f} ms")


def as_pct(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.1f}%"


def as_size(value: float | None) -> str:
    return _in_largest_unit(value, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}, otherwise="{:.0f} B")


def as_flops(value: float | None) -> str:
    units = {"PFLOP": 1e15, "TFLOP": 1e12, "GFLOP": 1e9, "MFLOP": 1e6}
    return _in_largest_unit(value, units, otherwise="{:,.0f} FLOP")


def _in_largest_unit(value: float | None, units: dict[str, float], otherwise: str) -> str:
    """`units` start with the largest. `otherwise` is the format of a value that is under them all."""
    if value is None:
        return NOT_MEASURED
    for unit, size in units.items():
        if value >= size:
            return f"{value / size:.1f} {unit}"
    return otherwise.format(value)


def as_rate(value: float | None) -> str:
    """Three digits, or all of those before the point."""
    if value is None:
        return NOT_MEASURED
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def as_shapes(shapes: list[list[int]]) -> str:
    """As in `8x512, 512x64 (3 times)`. Scalars are left out."""
    texts = []
    for text, run in groupby("x".join(map(str, shape)) for shape in shapes if shape):
        count = len(list(run))
        texts += [f"{text} ({count} times)"] if count > 2 else [text] * count
    return ", ".join(texts)


def as_count(summary: Summary, total: int) -> str:
    return as_number(summary.per_step(total))


def as_number(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.1f}".removesuffix(".0")


def plural(noun: str, count: int | None) -> str:
    if count == 1:
        return noun
    return f"{noun}es" if noun.endswith("ch") else f"{noun}s"


def per_unit(summary: Summary) -> str:
    """The words that follow a figure from `Summary.per_step`."""
    if summary.unit:
        return f" per {summary.unit}"
    return " in the window" if summary.serving else ""


def headline_span(summary: Summary) -> str:
    """What the headline's shares are shares of."""
    if is_unprofiled(summary):
        return "the unprofiled step"
    return "the profiled step" if summary.unit == "step" else "the profiled time"


def printable(text: str) -> str:
    """Keep escape sequences in a user's text from driving the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
