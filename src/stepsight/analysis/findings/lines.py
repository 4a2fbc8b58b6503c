"""The line of Python that the job was on during some stretches of time, from the window's samples."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from stepsight import markers
from stepsight.analysis.findings.host_time import waits_of
from stepsight.analysis.findings.rule import Facts, code
from stepsight.analysis.intervals import Intervals, contains, covering, elapsed, length
from stepsight.analysis.queue import long_gaps
from stepsight.readers.tables import rows_named

_MOST_LINES = 3
_LEAST_SHARE = 0.15


class Line(NamedTuple):
    """A function of the job's, at the line where most of its time went."""

    name: str  # Such as "train.py:40 in log", and then ", through" a library's line if most of that time was in one.
    share: float  # The whole function's part of the time that was asked about, up to 1.
    is_exact: bool  # If not, the time went to the code just before it, which held the GIL too briefly to be stopped.

    @property
    def text(self) -> str:
        """For the evidence."""
        return self.name if self.is_exact else markers.BEFORE_LINE + self.name

    @property
    def place(self) -> str:
        """For a sentence."""
        return f"{'at' if self.is_exact else 'just before'} {code(self.name)}"


def line_within(facts: Facts, spans: Mapping[int, Intervals]) -> Line | None:
    """The line that was sampled most in `spans`, which are by process. None where no sample fell in them."""
    return next(iter(lines_within(facts, spans)), None)


def lines_within(facts: Facts, spans: Mapping[int, Intervals]) -> list[Line]:
    """One line for each function that was sampled in `spans`, the longest first."""
    times = _time_by_line(facts, spans)
    whole = max(times.total(), sum(map(length, spans.values())))
    functions: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for text, time in times.items():
        functions[re.sub(r":\d+ in ", " in ", _own_line(text))][text] = time
    lines = [_busiest(function, whole) for function in functions.values()]
    return sorted(lines, key=lambda line: line.share, reverse=True)


def idle_lines(facts: Facts) -> list[Line]:
    """The few functions that hold a good part of the GPU's long gaps, other than those for input."""
    gaps = {} if facts.losses is None else facts.losses.gaps
    lines = lines_within(facts, {process: long_gaps(own) for process, own in gaps.items()})
    return [line for line in lines[:_MOST_LINES] if line.share >= _LEAST_SHARE]


def waiting_line(facts: Facts) -> str | None:
    """The line that was sampled most while the host waited for the GPU, in the timed steps and the detail."""
    capture, scope = facts.capture, facts.scope
    if capture is None or scope is None:
        return None
    scopes = [scope]
    if scope.detail is not None and len(scope.detail):
        scopes.append(replace(scope, window=covering(scope.detail), step_ranges=None, host_window={}))
    spans = {}
    for process in scope.host:
        waits = pd.concat([waits_of(capture, each, process) for each in scopes])
        if facts.pauses is not None and len(facts.pauses.allocations):  # Those waits are `allocator-churn`'s.
            waits = waits[~waits["start"].isin(capture.allocations["start"])]
        spans[process] = covering(waits[~waits["bulk_pageable"]])
    line = line_within(facts, spans)
    return None if line is None else line.name


def _busiest(function: Counter[str], whole_ns: int) -> Line:
    by_own_line: Counter[str] = Counter()
    for text, time in function.items():
        by_own_line[_own_line(text)] += time
    text = max(function, key=lambda text: (by_own_line[_own_line(text)], function[text]))
    name = text.removeprefix(markers.BEFORE_LINE)
    return Line(name, share=function.total() / whole_ns, is_exact=name == text)


def _own_line(text: str) -> str:
    return text.removeprefix(markers.BEFORE_LINE).partition(markers.THROUGH_LINE)[0]


def _time_by_line(facts: Facts, spans: Mapping[int, Intervals]) -> Counter[str]:
    """A sample stands for the sampler's period at the moment when it was due, and for the time until it was taken."""
    total: Counter[str] = Counter()
    if facts.capture is None:
        return total
    ranges = facts.capture.ranges
    samples = ranges[ranges["own"] & rows_named(ranges, lambda name: name.startswith(f"{markers.LINE} "))]
    for process, own in spans.items():
        rows = samples[samples["process"] == process]
        taken = rows["start"].to_numpy()
        due = taken - rows["number"].clip(lower=0).to_numpy()
        times = contains(own, due) * markers.LINE_PERIOD_NS + elapsed(own, taken) - elapsed(own, due)
        for name, time in zip(rows["name"][times > 0], times[times > 0], strict=True):
            total[name.partition(" ")[2]] += int(time)
    return total
