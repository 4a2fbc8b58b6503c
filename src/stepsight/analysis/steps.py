"""Which ranges of a capture are its steps, which GPU work they launched, and the window that they span."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.calls import Calls, find_calls
from stepsight.analysis.intervals import Intervals, contains, covering, intersect, length, union
from stepsight.analysis.step_figures import marks_of_kind, step_figures
from stepsight.analysis.units import ms
from stepsight.analysis.window import find_window
from stepsight.errors import StepsightError
from stepsight.readers.tables import BEFORE_CAPTURE, UNKNOWN, Capture, rows_named
from stepsight.summary.figures import Steps
from stepsight.summary.unprofiled import NO_WHOLE_STEP


@dataclass
class Scope:
    """The part of a capture that a summary describes."""

    counted: Capture  # Only the GPU work that counts, and only the ranges that can be phases.
    window: Intervals
    host: dict[int, Intervals]  # For each process, the time in which its ranges count.
    steps: Steps
    calls: Calls | None = None  # A server's. Its counted work then has the columns `call` and `share`.
    step_ranges: pd.DataFrame | None = None  # The counted steps in order, as RANGES. None for calls, or with no steps.
    detail: pd.DataFrame | None = None  # The times in which operators were recorded, as RANGES. Only with steps.
    # With steps, each process's side of the window: its first step to its last, less pauses and waits for backlog.
    host_window: dict[int, Intervals] = field(default_factory=dict)

    def in_host_window(self, process: int, spans: Intervals) -> Intervals:
        """The part of some host time that counts. Launches count wherever they fall in `host`."""
        return intersect(spans, self.host_window[process]) if self.host_window else spans


def find_scope(capture: Capture, whole: bool, pattern: re.Pattern[str] | None, notes: list[str]) -> Scope:
    ranges = capture.ranges.sort_values(["start", "end"], ascending=[True, False])
    is_mark = ranges["own"] & rows_named(ranges, lambda name: name.startswith(markers.MARK_PREFIX))
    is_layer = ranges["own"] & rows_named(ranges, lambda name: name.startswith(markers.LAYER))
    marks, ranges = ranges[is_mark], ranges[~(is_mark | is_layer)]
    if not whole and (calls := find_calls(marks, notes)):
        return _call_scope(replace(capture, ranges=ranges[~(ranges["own"] & (ranges["name"] == markers.STEP))]), calls)
    candidates = _step_ranges(ranges, pattern, notes)
    capture = replace(capture, ranges=ranges.drop(candidates.index))
    steps = candidates[_in_windows(candidates, marks, notes) & ~_holds_mark(candidates, marks, markers.VOID)]
    cut = _holds_mark(steps, marks, markers.CUT)
    if not cut.all():
        steps = steps[~cut]
    elif len(steps):
        steps = _recorded_parts(steps, marks, capture)
        notes.append(NO_WHOLE_STEP)
    if steps.empty and not any(len(rows) for rows in capture.work):
        raise StepsightError(
            "it holds no whole step and no CUDA activity. Check that the job used the GPU while it was recorded, "
            "and that CUDA tracing was on (nsys: --trace=cuda,nvtx; torch: ProfilerActivity.CUDA). "
            + " ".join(capture.diagnostics[:4])
        )
    if whole or steps.empty:
        why = "Steps were ignored on request" if whole else "No whole step is marked (see --step-range)"
        notes.append(f"{why}, so the figures are totals over the whole capture.")
        return _whole_capture(capture, steps)

    host = _by_process(steps)
    kernels, copies, memsets, graphs = (rows[launched_in(rows, host)] for rows in capture.work)
    detail = marks[marks["name"] == markers.DETAIL]
    counted = replace(capture, kernels=kernels, copies=copies, memsets=memsets, graphs=graphs)
    if outside := int((~capture.kernels["process"].isin(host)).sum()):
        notes.append(f"{outside} kernels of processes outside these steps are left out; --whole counts them.")
    if len(host) > 1:
        notes.append(f"{len(host)} processes mark steps: GPU figures are their sum, and CPU times their mean.")
    window, host_window = find_window(capture, counted, steps, marks, notes)
    figures = step_figures(counted, steps, marks, window, notes)
    return Scope(counted, window, host, figures, step_ranges=steps, detail=detail, host_window=host_window)


def _call_scope(capture: Capture, calls: Calls) -> Scope:
    launches = capture.launches.assign(launched=capture.launches["start"])
    kernels, copies, memsets, graphs, launches = map(calls.counted_work, (*capture.work, launches))
    counted = replace(capture, kernels=kernels, copies=copies, memsets=memsets, graphs=graphs, launches=launches)
    start, count = calls.counted["start"].min(), len(calls.counted)
    window = union(
        [start], [max(start + 1, *(rows["end"].max() for rows in (calls.counted, *counted.work) if len(rows)))]
    )
    steps = Steps(int(calls.counted.index[0]), count, ms(length(window) / count), stage=markers.SERVING)
    return Scope(counted, window, {calls.process: covering(calls.counted)}, steps, calls)


def launched_in(work: pd.DataFrame, spans: dict[int, Intervals]) -> NDArray[np.bool_]:
    """Match by process and time. Matching by thread would lose the backward pass, which autograd's thread launches."""
    inside = np.zeros(len(work), dtype=bool)
    for process, intervals in spans.items():
        inside |= (work["process"].to_numpy() == process) & contains(intervals, work["launched"])
    return inside


def _by_process(ranges: pd.DataFrame) -> dict[int, Intervals]:
    return {int(process): covering(ranges[ranges["process"] == process]) for process in ranges["process"].unique()}


def _step_ranges(ranges: pd.DataFrame, pattern: re.Pattern[str] | None, notes: list[str]) -> pd.DataFrame:
    named_step = ranges[ranges["name"] == markers.STEP]
    torch_steps = ranges[rows_named(ranges, re.compile(r"ProfilerStep#\d{1,18}").fullmatch)]
    torch_steps = torch_steps.assign(number=[int(name.partition("#")[2]) for name in torch_steps["name"]])
    for found in (named_step[named_step["own"] & (named_step["number"] != UNKNOWN)], torch_steps, named_step):
        if len(found):
            if pattern:
                notes.append("--step-range was not used, since the capture marks its own steps.")
            return _outermost(found)
    if pattern is None:
        return named_step
    found = ranges[rows_named(ranges, pattern.search)]
    if found.empty:
        common = ", ".join(repr(name) for name in ranges["name"].value_counts().index[:8])
        raise StepsightError(f"no range matches --step-range {pattern.pattern!r}. Its ranges: {common or 'none'}.")
    return _outermost(found)


def _outermost(ranges: pd.DataFrame) -> pd.DataFrame:
    reach = ranges.groupby("process")["end"].cummax().groupby(ranges["process"]).shift(fill_value=BEFORE_CAPTURE)
    return ranges[ranges["end"] > reach]


def _in_windows(steps: pd.DataFrame, marks: pd.DataFrame, notes: list[str]) -> NDArray[np.bool_]:
    """nsys stops a few steps late and records every rank, so the window's own marks pick its steps."""
    opens = marks_of_kind(marks, markers.WINDOW)
    ends = marks[marks["name"] == markers.WINDOW_END]
    if opens.empty and ends.empty:
        return np.ones(len(steps), dtype=bool)
    if opens.empty:
        notes.append("Recording began late, so the window's first steps may be missing.")
        opens = ends.assign(start=BEFORE_CAPTURE)
    edges = pd.concat([opens.assign(opened=True), ends.assign(opened=False)])
    last = pd.merge_asof(steps, edges.sort_values("start")[["start", "process", "opened"]], on="start", by="process")
    return last["opened"].eq(True).to_numpy(dtype=bool)


def _holds_mark(steps: pd.DataFrame, marks: pd.DataFrame, name: str) -> NDArray[np.bool_]:
    found = marks.loc[marks["name"] == name, ["start", "process"]]
    after = pd.merge_asof(steps, found.assign(mark=found["start"]), on="start", by="process", direction="forward")
    return (after["mark"] <= after["end"]).to_numpy(dtype=bool)


def _recorded_parts(steps: pd.DataFrame, marks: pd.DataFrame, capture: Capture) -> pd.DataFrame:
    """A step in which the budget stopped the recording ends with the last thing that was recorded."""
    times = np.concatenate([capture.ranges["start"], *(rows["launched"] for rows in capture.work)])
    steps = steps.copy()
    for index, start, end in steps.loc[_holds_mark(steps, marks, markers.SPENT), ["start", "end"]].itertuples():
        steps.loc[index, "end"] = times[times <= end].max(initial=start) + 1
    return steps


def _whole_capture(capture: Capture, steps: pd.DataFrame) -> Scope:
    work = pd.concat([rows[["launched", "start", "end"]] for rows in capture.work])
    times = (steps[["start", "end"]] if work.empty else work).to_numpy().ravel()
    window = union([times[times != BEFORE_CAPTURE].min()], [times.max()])
    return Scope(capture, window, dict.fromkeys(map(int, capture.ranges["process"].unique()), window), Steps())
