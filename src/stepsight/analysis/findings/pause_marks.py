"""Reads the marks in which a window tells of collections, recompilations, graph breaks and clocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

import pandas as pd

from stepsight import markers
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import MAX_TIME_NS, Capture, rows_named, table

_SPANS = dict.fromkeys(("start", "end", "process"), "int64")
COLLECTIONS = _SPANS | {"explicit": "bool", "generation": "int64", "line": "object"}
# `reason` is None for later work on a recompiled graph. `baseline_step_ms` is what it added to the baseline's step.
RECOMPILATIONS = _SPANS | {"function": "object", "reason": "object", "gave_up": "bool", "baseline_step_ms": "float64"}


class Mark(NamedTuple):
    """One mark's facts, with the time of the `markers.NOW` before it."""

    facts: dict[str, str]
    process: int
    now: int

    def text(self, key: str) -> str | None:
        return markers.fact(self.facts, key, unquote)

    def number(self, key: str) -> float:
        """0 where it is missing."""
        return next(iter(self.numbers(key)), 0.0)

    def numbers(self, key: str) -> list[float]:
        return [each for each in markers.fact(self.facts, key, markers.times) or [] if each < MAX_TIME_NS / 1e7]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        for ago_ms, ms in zip(self.numbers("ago_ms"), self.numbers("ms"), strict=False):
            start = self.now - round(ago_ms * 1e6)
            yield start, start + round(ms * 1e6), self.process


def marks_of(capture: Capture, scope: Scope, kind: str) -> Iterator[Mark]:
    """Those of the processes whose steps count."""
    ranges = capture.ranges
    is_wanted = rows_named(ranges, lambda name: markers.kind_of(name) in (kind, markers.NOW))
    rows = ranges[is_wanted & ranges["own"] & ranges["process"].isin(scope.host)].sort_values("start", kind="stable")
    now: dict[int, int] = {}
    for name, process, end in rows[["name", "process", "end"]].itertuples(index=False):
        if name == markers.NOW:
            now[process] = end
        elif process in now:
            yield Mark(markers.window_facts(name), process, now[process])


def marked_collections(capture: Capture, scope: Scope) -> pd.DataFrame:
    rows = (
        (*span, mark.text("explicit") == "True", mark.number("generation"), mark.text("line"))
        for mark in marks_of(capture, scope, markers.COLLECTIONS)
        for span in mark.spans()
    )
    return table(rows, COLLECTIONS)


def marked_recompilations(capture: Capture, scope: Scope) -> pd.DataFrame:
    """The job's latest, whether or not they fell in the window."""
    rows = (
        (
            *span,
            mark.text("function"),
            mark.text("reason"),
            mark.text("gave_up") == "True",
            mark.number("baseline_step_ms"),
        )
        for mark in marks_of(capture, scope, markers.RECOMPILED)
        for span in mark.spans()
    )
    return table(rows, RECOMPILATIONS)
