"""Figures of single steps, from which a comparison tells noise from change."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.calls import Calls
from stepsight.analysis.intervals import covering, elapsed, intersect, length, subtract
from stepsight.analysis.noise import Sampling, median_error_pct
from stepsight.analysis.step_times import step_of, step_times
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import duration, ms
from stepsight.readers.operators import OPTIMIZER_STEP
from stepsight.readers.tables import UNKNOWN, rows_named
from stepsight.summary import Summary
from stepsight.summary.spread import Spread, kernel_key

MAX_STEPS = 100
MAX_KERNELS = 200
_MAX_CYCLE = 256

_Times = NDArray[np.int64]


class _GpuClock:
    """A clock that advances, at each launch, by the GPU time of what was launched."""

    def __init__(self, process: int, *tables: pd.DataFrame) -> None:
        work = pd.concat([rows.loc[rows["process"] == process, ["launched", "start", "end"]] for rows in tables])
        work = work.sort_values("launched")
        self._times = work["launched"].to_numpy()
        self._spent = np.append(0, (work["end"] - work["start"]).to_numpy().cumsum())

    def __call__(self, times: _Times) -> _Times:
        return np.asarray(self._spent[np.searchsorted(self._times, times)])


def spread_of(scope: Scope, summary: Summary) -> Spread | None:
    if scope.calls is not None:
        return _of_calls(scope, scope.calls, summary)
    if scope.step_ranges is None or not scope.steps.count or not length(scope.window):
        return None
    steps, count = scope.step_ranges, scope.steps.count
    ranges = scope.counted.ranges
    kernel_steps = step_of(scope.counted.kernels, steps, "launched")
    is_optimizer = rows_named(ranges, lambda name: name == markers.OPTIMIZER or name.startswith(OPTIMIZER_STEP))
    optimized = np.isin(np.arange(count), step_of(ranges[is_optimizer], steps, "start"))
    launches = _if_periodic(np.bincount(kernel_steps, minlength=count))
    kinds = 2 * launches + np.where(optimized, 1, 0)  # One kind for each pair of the two.
    sampling = Sampling(kinds)
    times = step_times(scope.counted, steps, scope.window)
    spread = Spread(
        step_ms=[ms(run.mean()) for run in np.array_split(times, min(count, MAX_STEPS))],
        optimizer_steps=int(optimized.sum()) or None,
        degrees_of_freedom=sampling.freedom,
        step_error_pct=sampling.error_pct(times),
        kernel_error_pct=_kernel_errors(scope.counted.kernels, kernel_steps, sampling, summary),
    )
    if blocks := scope.steps.baseline_blocks_ms:
        # Nothing marks the baseline's steps, but they go through the same cycle as the window's.
        baseline = Sampling(kinds=np.arange(len(blocks)) % _cycle(kinds))
        spread.baseline_degrees_of_freedom = baseline.freedom
        spread.baseline_error_pct = baseline.error_pct(np.array(blocks))
    _add_phases(spread, scope, steps, sampling, list(summary.phases))
    return spread


def _if_periodic(launches: _Times) -> _Times:
    """Launch counts that repeat exactly are the job's design, as under gradient accumulation. Others are noise."""
    periods = range(2, min(len(launches) // 2, _MAX_CYCLE) + 1)
    periodic = any(np.array_equal(launches[period:], launches[:-period]) for period in periods)
    return launches if periodic else np.zeros_like(launches)


def _cycle(kinds: _Times) -> int:
    """After how many steps the kinds repeat, in a window of whole cycles. 1 where all are alike."""
    periods = range(1, min(len(kinds), _MAX_CYCLE) + 1)
    return next((period for period in periods if np.array_equal(kinds, np.roll(kinds, period))), 1)


def _add_phases(spread: Spread, scope: Scope, steps: pd.DataFrame, sampling: Sampling, names: list[str]) -> None:
    counted, errors = scope.counted, (spread.host_error_pct, spread.gpu_error_pct, spread.copy_error_pct)
    times, outside = np.zeros((len(names), len(errors), sampling.count)), np.zeros(sampling.count)
    for process, host in scope.host.items():
        own = steps[steps["process"] == process]
        edges = np.append(own["start"], own["end"].iloc[-1])
        ranges = counted.ranges[(counted.ranges["process"] == process) & counted.ranges["name"].isin(names)]
        host_clock = partial(elapsed, scope.host_window[process])
        clocks = host_clock, _GpuClock(process, counted.kernels, counted.graphs), _GpuClock(process, counted.copies)
        for name, rows in ranges.groupby("name"):
            spans = intersect(covering(rows), host)
            times[names.index(str(name)), :, : len(own)] += [
                np.diff(elapsed(clock(spans), clock(edges))) for clock in clocks
            ]
        outside[: len(own)] += np.diff(elapsed(scope.in_host_window(process, subtract(host, covering(ranges))), edges))
    for name, series in zip(names, times, strict=True):
        for found, values in zip(errors, series, strict=True):
            if (error := sampling.error_pct(values)) is not None:
                found[name] = error
    spread.outside_phases_ms = ms(outside.sum() / len(scope.host))
    spread.outside_phases_error_pct = sampling.error_pct(outside)


def _kernel_errors(kernels: pd.DataFrame, places: _Times, sampling: Sampling, summary: Summary) -> dict[str, float]:
    times = (kernels["end"] - kernels["start"]).to_numpy()
    rows_of = kernels.groupby("name", sort=False, observed=True).indices
    errors = {}
    for kernel in summary.kernel_rows[:MAX_KERNELS]:
        rows = rows_of[kernel.name]
        if (error := sampling.error_pct(np.bincount(places[rows], times[rows], sampling.count))) is not None:
            errors[kernel_key(kernel.name)] = error
    return errors


def _of_calls(scope: Scope, calls: Calls, summary: Summary) -> Spread | None:
    done = calls.counted[calls.counted["outcome"] == markers.DONE]
    if done.empty:
        return None
    latencies = (done["end"] - done["start"]).to_numpy()
    shown = np.linspace(0, len(done) - 1, min(len(done), MAX_STEPS)).round().astype(int)
    together = duration(done) / max(length(covering(done)), 1)
    spread = Spread(
        step_ms=[ms(each) for each in latencies[shown]],
        degrees_of_freedom=len(done) - 1,
        step_error_pct=median_error_pct(latencies, together),
    )
    blocks = markers.fact(calls.facts, "baseline_blocks_ms", markers.times)
    if blocks and (count := markers.fact(calls.facts, "baseline_count", int)):
        spread.baseline_degrees_of_freedom = len(blocks) - 1
        spread.baseline_error_pct = median_error_pct(np.array(blocks), together * len(blocks) / count)
    places = calls.counted.index.get_indexer(pd.Index(scope.counted.kernels["call"]))
    if (places != UNKNOWN).all():  # Shared launches have no time in any one call.
        sampling = Sampling(np.zeros(len(calls.counted), dtype=np.int64))
        spread.kernel_error_pct = _kernel_errors(scope.counted.kernels, places, sampling, summary)
    return spread
