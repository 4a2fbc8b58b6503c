"""Merges Nsight Compute's counters into a timeline's summary. Times and counts stay the timeline's."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis import launch_figures
from stepsight.analysis.counters import (
    Weighted,
    by_duration,
    by_name,
    describe_gaps,
    fill_row,
    has_tensor_counters,
    mean,
    tensor_ms,
)
from stepsight.analysis.kernel_names import normalized_name
from stepsight.analysis.tensor import time_shares
from stepsight.analysis.units import duration, pct
from stepsight.errors import StepsightError
from stepsight.readers.ncu import metrics
from stepsight.readers.ncu.launches import Counters, Launch
from stepsight.readers.tables import BLOCK, GRID
from stepsight.summary import Summary
from stepsight.summary.figures import Ncu
from stepsight.summary.unprofiled import ACTIVITY_OF_KERNELS

_Durations = list[tuple[list[int], NDArray[np.int64]]]  # Of a kernel's launches in the timeline, by grid and block.


def merge_counters(summary: Summary, kernels: pd.DataFrame, counters: Counters, file: str) -> None:
    """`kernels` are the launches that the summary counts."""
    measured = _by_timeline_name(counters.launches, [row.name for row in summary.kernel_rows])
    if not measured:
        raise StepsightError(f"none of its kernels is in {file}. Give two captures of the same job.")
    timeline = kernels.groupby("name", observed=True)
    covered: Weighted = []
    for row in summary.kernel_rows:
        if launches := measured.get(row.name):
            durations = _durations(timeline.get_group(row.name))
            covered += _weigh_by_timeline(launches, durations)
            fill_row(row, launches, partial(_weigh_for_row, durations=durations), counters)
    count = sum(row.ncu_launches or 0 for row in summary.kernel_rows)
    coverage = pct(sum(time for _, time in covered), duration(kernels))
    summary.ncu = Ncu(file, count, coverage, tensor_ms(covered) if coverage else None)

    sampled = summary.tensor
    summary.tensor = time_shares(summary.kernel_rows, summary.gpu.graph_ms or 0)
    summary.tensor.active_pct = sampled.active_pct
    summary.tensor.evidence = "counters" if has_tensor_counters(counters) else sampled.evidence
    summary.notes += [*counters.notes, *describe_gaps(counters)]
    if sampled.active_pct is None and (active := mean(covered, launch_figures.tensor_activity)) is not None:
        summary.tensor.active_pct = active
        summary.notes.append(ACTIVITY_OF_KERNELS)
    if len(measured) < len(summary.kernel_rows):
        summary.notes.append(
            f"ncu measured {len(measured)} of {len(summary.kernel_rows)} kernels. The rest have no counters."
        )
    if unmatched := sum(launch.count for launch in counters.launches) - count:
        summary.notes.append(f"{unmatched} of ncu's launches are of kernels outside these steps, and are left out.")


def _by_timeline_name(launches: list[Launch], names: list[str]) -> dict[str, list[Launch]]:
    """nsys and ncu's reports spell names alike. torch.profiler and ncu's exports each have their own way."""
    spellings = defaultdict(list)
    for name in names:
        spellings[normalized_name(name)].append(name)
    found: dict[str, list[Launch]] = defaultdict(list)
    for name, own in by_name(launches).items():
        alike = spellings[normalized_name(name)]
        if name in alike or len(alike) == 1:
            found[name if name in alike else alike[0]] += own
    return dict(found)


def _durations(timeline: pd.DataFrame) -> _Durations:
    by_shape = timeline.groupby([*GRID, *BLOCK])
    return [(np.array(sizes).tolist(), (own["end"] - own["start"]).to_numpy()) for sizes, own in by_shape]


def _weigh_for_row(launches: list[Launch], durations: _Durations) -> Weighted:
    """Launches of grids that the timeline lacks cover nothing, but still tell of their kernel."""
    weighted = _weigh_by_timeline(launches, durations)
    return weighted if any(time for _, time in weighted) else by_duration(launches)


def _weigh_by_timeline(launches: list[Launch], durations: _Durations) -> Weighted:
    """Give each timeline launch's time to the measured launch of its grid and block that is nearest in duration.

    The duration matters because a persistent matrix kernel keeps one grid for every shape of product.
    """
    times = np.zeros(len(launches))
    for shape, lasted in durations:
        alike = [
            index
            for index, launch in enumerate(launches)
            if not (launch.grid and launch.block) or min(shape) <= 0 or launch.grid + launch.block == shape
        ]
        if alike:
            alike.sort(key=lambda index: launches[index].metrics.get(metrics.DURATION, 0))
            measured = np.array([launches[index].metrics.get(metrics.DURATION, 0) for index in alike])
            nearest = np.searchsorted(np.sqrt(measured[:-1] * measured[1:]), lasted)
            np.add.at(times, np.array(alike)[nearest], lasted)
    return list(zip(launches, times.tolist(), strict=True))
