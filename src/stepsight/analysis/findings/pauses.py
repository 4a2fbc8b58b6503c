"""When the host stood still for the compiler, the collector or the allocator, and how much of that recurs."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis.findings.host_time import host_span
from stepsight.analysis.findings.pause_marks import RECOMPILATIONS, marked_collections, marked_recompilations
from stepsight.analysis.intervals import (
    Intervals,
    contains,
    covering,
    elapsed,
    intersect,
    length,
    overlap,
    subtract,
    union,
)
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture, rows_named, table

# A pause inside another, such as a collection while compiling, belongs to the one that comes first here.
COMPILING, EXPLICIT_GC, AUTOMATIC_GC, ALLOCATING = KINDS = ("compiling", "explicit_gc", "automatic_gc", "allocating")

_LEAST_AUTOMATIC_NS = 500_000  # In a step. A profiler's own garbage sets off a few young collections.
_LEAST_REFILLS = 10  # With no steps: how often memory must be freed and then allocated again, to be more than set-up.
_TRACED_COMPILATIONS = ("_compile.compile_inner (dynamo_timed)", "compile_fx.<locals>.bw_compiler (dynamo_timed)")


@dataclass
class Pauses:
    """A window's pauses. Each table has `start`, `end` and `process`."""

    scope: Scope
    recompilations: pd.DataFrame  # RECOMPILATIONS. Also those from before the window.
    collections: pd.DataFrame  # COLLECTIONS, in the counted steps.
    allocations: pd.DataFrame  # `Capture.allocations` in the counted steps, if they are churn and not growth.

    def spans(self, process: int) -> dict[str, Intervals]:
        """By kind. They don't overlap."""
        explicit = self.collections["explicit"]
        tables = (self.recompilations, self.collections[explicit], self.collections[~explicit], self.allocations)
        free, spans = host_span(self.scope, process), {}
        for kind, rows in zip(KINDS, tables, strict=True):
            spans[kind] = intersect(free, covering(rows[rows["process"] == process]))
            free = subtract(free, spans[kind])
        return spans

    def recurring_ns(self, kind: str, lost: Intervals, process: int) -> int:
        """How much of some time that one kind of pause lost would be lost in as many other steps.

        A window is short. What one of its steps lost beyond any other counts only as far as the baseline has slow
        steps too. Recompilations need no such guess, since it is known which of them the baseline holds.
        """
        steps = self.scope.steps
        if kind == COMPILING and steps.baseline_ms:
            own = self.recompilations[self.recompilations["process"] == process]
            return round(float(own["baseline_step_ms"].sum()) * (steps.count or 0) * 1e6)
        ends = _step_ends(self.scope, process)
        if kind == COMPILING or len(ends) < (1 if kind == AUTOMATIC_GC else 2):
            return length(lost)
        second, worst = sorted([0, *np.diff(elapsed(lost, ends), prepend=0).tolist()])[-2:]
        blocks = steps.baseline_blocks_ms or [0.0]
        in_slow_steps = max(fmean(blocks) - median(blocks), 0) * len(ends) * 1e6
        return length(lost) - round(max(worst - second - in_slow_steps, 0))

    def host_ms(self, kind: str) -> float:
        """The host's time in one kind of pause that recurs, as a mean over the processes.

        Where the profiled steps were slower than the baseline, the pause keeps its share of the step.
        """
        steps, times = self.scope.steps, []
        for process in self.scope.host:
            spans = self.spans(process)[kind]
            paused = self.recurring_ns(kind, spans, process)
            whole = length(host_span(self.scope, process)) - length(spans) + paused
            unprofiled = steps.baseline_ms * steps.count * 1e6 if steps.baseline_ms and steps.count else whole
            times.append(paused * min(unprofiled / max(whole, 1), 1) / 1e6)
        return fmean(times or [0])

    def in_phase_ms(self, name: str) -> float:
        """All the pauses' time inside a phase, as a mean over the processes."""
        ranges, times = self.scope.counted.ranges, []
        for process in self.scope.host:
            phase = covering(ranges[(ranges["name"] == name) & (ranges["process"] == process)])
            times.append(sum(overlap(phase, spans) for spans in self.spans(process).values()) / 1e6)
        return fmean(times or [0])


def find_pauses(capture: Capture, scope: Scope) -> Pauses:
    recompilations = marked_recompilations(capture, scope)
    if recompilations.empty:
        recompilations = _traced_recompilations(capture, scope)
    # One that took longer than any of the baseline's steps ran between them, as in a validation.
    blocks = scope.steps.baseline_blocks_ms or [np.inf]
    recompilations.loc[recompilations["baseline_step_ms"] > 1.1 * max(blocks) / len(blocks), "baseline_step_ms"] = 0.0

    collections = in_steps(marked_collections(capture, scope), scope)
    collections = collections[~_inside(collections, recompilations)]
    if length(covering(collections[~collections["explicit"]])) < _LEAST_AUTOMATIC_NS * (scope.steps.count or 1):
        collections = collections[collections["explicit"]]
    return Pauses(scope, recompilations, collections, _churn(capture, scope, recompilations))


def in_steps(rows: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    """The rows whose middle is in the host's side of the window."""
    inside = np.zeros(len(rows), dtype=bool)
    middles = rows["start"] + (rows["end"] - rows["start"]) // 2
    for process in rows["process"].unique():
        inside |= (rows["process"] == process).to_numpy() & contains(host_span(scope, process), middles)
    return rows[inside & rows["process"].isin(scope.host or rows["process"])]


def _inside(rows: pd.DataFrame, others: pd.DataFrame) -> NDArray[np.bool_]:
    return contains(covering(others), rows["start"])


def _step_ends(scope: Scope, process: int) -> NDArray[np.int64]:
    if scope.calls is not None:
        return np.sort(scope.calls.counted["end"])
    if (steps := scope.step_ranges) is None:
        return np.array([], dtype=np.int64)
    return steps.loc[steps["process"] == process, "end"].to_numpy()


def _traced_recompilations(capture: Capture, scope: Scope) -> pd.DataFrame:
    """From torch's own ranges, which name no function. What is compiled in the first step may be for the first time."""
    numbers = [number for number, each in enumerate(capture.operators) if each.name in _TRACED_COMPILATIONS]
    as_operators = capture.operator_calls[capture.operator_calls["operator"].isin(numbers)]
    as_ranges = capture.ranges[rows_named(capture.ranges, _TRACED_COMPILATIONS.__contains__)]
    rows = []
    for process in scope.host:
        if len(ends := _step_ends(scope, process)):
            spans = covering(*(each[each["process"] == process] for each in (as_operators, as_ranges)))
            if contains(union(ends[:1], ends[-1:]), spans[:, 0]).any():
                rows += [(start, end, process, None, "", False, 0.0) for start, end in spans]
    return table(rows, RECOMPILATIONS)


def _churn(capture: Capture, scope: Scope, recompilations: pd.DataFrame) -> pd.DataFrame:
    """The allocator's calls on threads that launch, where memory is freed and taken again, or grows in most steps."""
    calls = in_steps(capture.allocations, scope).sort_values("start")
    calls = calls[~_inside(calls, recompilations)]
    churn = [calls[:0]]
    for process in calls["process"].unique():
        threads = capture.launches.loc[capture.launches["process"] == process, "thread"].unique()
        own, ends = calls[(calls["process"] == process) & calls["thread"].isin(threads)], _step_ends(scope, process)
        if len(ends):
            steps_with_calls = len(np.unique(np.searchsorted(ends, own["start"], side="right")))
            is_churn = own["frees"].nunique() == 2 or steps_with_calls > max(len(ends) / 2, 1)
        else:
            is_churn = (np.diff(own["frees"].astype(int)) < 0).sum() >= _LEAST_REFILLS
        if is_churn:
            churn.append(own)
    return pd.concat(churn)
