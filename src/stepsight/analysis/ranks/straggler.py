"""Ranks in lock step all take the same time. The straggler has the most work of its own, and the others wait."""

from __future__ import annotations

import math
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepsight.analysis.noise import critical_t
from stepsight.summary.ranks import Rank, StepTimes

# The least lead that counts, as a share of the step. Equal processes drift apart on a CPU, and few steps hide noise.
_LEAST_SHARE, _LEAST_ROUGH_SHARE = 0.02, 0.10
_SUSPECT_SHARE = 0.2
_LEAST_HOST_MS = 2
_ENOUGH_STEPS = 3
_FALSE_ALARMS = 0.01

_Times = NDArray[np.float64]


class Straggler(NamedTuple):
    """The rank that the others wait for, beside a typical one. Times are per step."""

    rank: Rank
    typical: Rank
    also: list[int]  # Other slow ranks. The gain needs them fixed too.
    work_ms: float
    typical_ms: float
    gain_ms: float


def find_straggler(rows: list[Rank]) -> Straggler | None:
    rows, step, wait = _comparable(rows)
    if not step.size:
        return None
    # Waiting for a profiler that started late lengthens the step and the wait alike, and leaves this be.
    work = step - wait
    order = [int(at) for at in np.argsort(work.mean(axis=1), kind="stable")]
    typical = order[(len(rows) - 2) // 2]
    on_gpu = all(row.kernel_ms and row.work_ms is not None for row in rows)
    share = _LEAST_SHARE if on_gpu and step.shape[1] >= _ENOUGH_STEPS else _LEAST_ROUGH_SHARE
    least_ms = max(share * float(step.mean(axis=1).min()), 0 if on_gpu else _LEAST_HOST_MS)
    leads = {at: _clear_lead(work[at] - work[typical], least_ms, len(rows)) for at in order}
    if not (slow := [at for at in order if leads[at]]):
        return None
    worst, others = max(slow, key=leads.__getitem__), [at for at in order if not leads[at]]
    # A fix wins no more than the others wait, and only until the next slowest rank is the limit.
    next_slowest = max(float(np.median(work[at] - work[typical])) for at in others)
    gain_ms = min(leads[worst] - next_slowest, median_low(wait[others].mean(axis=1).tolist()))
    if gain_ms < least_ms:
        return None
    typical_ms, also = float(work[typical].mean()), [rows[at].rank for at in slow if at != worst]
    work_ms = typical_ms + leads[worst]
    return Straggler(rows[worst], rows[typical], sorted(also), work_ms=work_ms, typical_ms=typical_ms, gain_ms=gain_ms)


def suspect(rows: list[Rank]) -> tuple[int, float] | None:
    """The rank that works far longer than a typical one on average, and by how much a step. It may be noise."""
    rows, step, wait = _comparable(rows)
    if not step.size:
        return None
    work = (step - wait).mean(axis=1)
    lead_ms = float(work.max() - np.sort(work)[(len(rows) - 2) // 2])
    return (rows[work.argmax()].rank, lead_ms) if lead_ms > max(_SUSPECT_SHARE * step.mean(), _LEAST_HOST_MS) else None


def _comparable(rows: list[Rank]) -> tuple[list[Rank], _Times, _Times]:
    rows = [row for row in rows if row.laps and row.laps.wait_ms is not None]
    if any(row.work_ms is not None for row in rows):
        rows = [row for row in rows if row.work_ms is not None]
    if len(rows) < 2:
        return rows, np.empty(0), np.empty(0)
    return rows, *_side_by_side([row.laps for row in rows if row.laps])


def start_skew_ms(row: Rank, rows: list[Rank]) -> float:
    """How long a rank's first step waited for ranks that began to record later. They all leave that step together."""
    if row.laps is None or row.laps.wait_ms is None or row.work_ms is None:
        return 0
    first = (row.laps.numbers or [])[:1]
    alike = [each.laps for each in rows if each.laps and (each.laps.numbers or [])[:1] == first]
    step_ms, wait_ms = row.laps.step_ms[0], row.laps.wait_ms
    if len(wait_ms) < 2:
        return 0
    return max(min(step_ms - min(each.step_ms[0] for each in alike), wait_ms[0] - float(np.median(wait_ms[1:]))), 0)


def _side_by_side(laps: list[StepTimes]) -> tuple[_Times, _Times]:
    """Step and wait times, by rank and step, for the steps that all ranks have."""
    numbered = all(each.numbers for each in laps)
    keys = [each.numbers if numbered and each.numbers else range(len(each.step_ms)) for each in laps]
    shared = sorted(set(keys[0]).intersection(*keys))
    places = [[own.index(key) for key in shared] for own in keys]
    step = [[each.step_ms[at] for at in own] for each, own in zip(laps, places, strict=True)]
    wait = [[(each.wait_ms or [])[at] for at in own] for each, own in zip(laps, places, strict=True)]
    return np.array(step), np.array(wait)


def _clear_lead(leads: _Times, least_ms: float, ranks: int) -> float:
    """A rank's extra work in a step, or 0 where noise or one bad step could explain it."""
    count, middle = len(leads), float(np.median(leads))
    scatter = 1.48 * float(np.median(np.abs(leads - middle)))
    if np.sort(leads)[count // 4] > max(least_ms, middle / 4) and middle > 3 * scatter / math.sqrt(count):
        return middle
    if count >= _ENOUGH_STEPS:  # It may be slow in only some of the steps.
        noise = critical_t(count - 1, _FALSE_ALARMS / ranks) * float(leads.std(ddof=1)) / math.sqrt(count)
        if (mean := float(leads.mean())) > max(least_ms, noise):
            return mean
    return 0
