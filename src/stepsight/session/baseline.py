"""The unprofiled step time, from CUDA events, so that it follows the GPU without waiting for it."""

from __future__ import annotations

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from stepsight import markers
from stepsight.capture import device
from stepsight.capture.gpu_clock import Interval, moment

_KEPT_STEPS = 1000
_MOST_BLOCKS = 20
_KEPT_FETCHES = 64
_KEPT_EARLIER_STEPS = 5


def baseline_facts(times_ms: Sequence[float], average: Callable[[Sequence[float]], float]) -> dict[str, object]:
    """What a window's mark says of some unprofiled steps or calls: their average, and enough to tell its noise.

    That is the averages of equal blocks of consecutive ones. Up to 20 steps are a block each.
    """
    if not times_ms:
        return {}
    count = len(times_ms)
    size = math.ceil(count / _MOST_BLOCKS)
    blocks = [average(times_ms[start : start + size]) for start in range(count % size, count, size)]
    return {
        "baseline_ms": round(average(times_ms), 4),
        "baseline_count": count,
        "baseline_blocks_ms": ",".join(f"{block:.4f}" for block in blocks),
    }


class Baseline:
    """Times a loop's unprofiled steps, to compare a window with.

    The steps just before a scheduled window are timed on the GPU. A triggered window comes with no warning, so every
    step is timed on the CPU's clock too.
    """

    def __init__(self) -> None:
        self._times_ms: list[float] = []  # Of the latest baseline's steps.
        self._earlier_slowest_ms: list[float] = []  # Among twice as many steps before those: do their stalls recur?
        self._ended_s: float | None = None  # When the last of those ended, on `perf_counter`.
        self._timed: deque[Interval] = deque(maxlen=_KEPT_STEPS)  # Since the last `update`.
        self._gpu: int | None = None
        self._step_start: Any = None  # While steps are being timed. Each starts where the one before it ended.
        self._last_step_ended: float | None = None
        self._cpu_seconds: deque[float] = deque(maxlen=_KEPT_STEPS)
        self._fetches_ms: deque[float] = deque(maxlen=_KEPT_FETCHES)  # Of timed steps in a row.
        self._fetch_ms = 0.0  # Of this step.
        self._fetch_began: float | None = None
        self._follows_a_pause = True

    @property
    def is_timing(self) -> bool:
        return self._step_start is not None

    @property
    def fetch_facts(self) -> dict[str, object]:
        """How long the steps that were just timed spent in the phase `data`. Read it before `update`."""
        return {"fetch_ms": markers.listed(self._fetches_ms)} if any(self._fetches_ms) else {}

    @property
    def step_ms(self) -> float | None:
        """The latest baseline, as of the last `update`."""
        return fmean(self._times_ms) if self._times_ms else None

    @property
    def facts(self) -> dict[str, object]:
        """What a window's mark says of the baseline."""
        return baseline_facts(self._times_ms, fmean) | {
            "baseline_ended_s": self._ended_s,
            "earlier_slowest_ms": markers.listed(self._earlier_slowest_ms) or None,
        }

    def begin_step(self) -> None:
        """Call only for the steps that are to be timed on the GPU."""
        if self._step_start is None:
            self._gpu = next(iter(device.in_use()), None)
            self._step_start = moment(self._gpu)

    def set_phase(self, name: str | None) -> None:
        """Call while `is_timing`."""
        now = time.perf_counter()
        if self._fetch_began is not None:
            self._fetch_ms += (now - self._fetch_began) * 1e3
        self._fetch_began = now if name == "data" else None

    def end_step(self) -> float | None:
        """Call for every unprofiled step. Returns the seconds since the one before it ended, if it follows one."""
        if self._step_start is not None:
            end = moment(self._gpu)
            self._timed.append(Interval(self._gpu, self._step_start, end))
            self._step_start = end
            self.set_phase(None)
            if not self._follows_a_pause:  # An epoch's first fetch waits for workers that have only just started.
                self._fetches_ms.append(self._fetch_ms)
            self._fetch_ms, self._follows_a_pause = 0.0, False
        began, self._last_step_ended = self._last_step_ended, time.perf_counter()
        if began is None:
            return None
        self._cpu_seconds.append(self._last_step_ended - began)
        return self._cpu_seconds[-1]

    def pause(self) -> None:
        self._step_start = self._last_step_ended = self._fetch_began = None
        self._fetches_ms.clear()
        self._follows_a_pause = True

    def cpu_clock_ms(self, most_steps: int | None) -> list[float]:
        """The times of recent steps. Over many of them, the CPU can't be far ahead of the GPU."""
        steps = min(most_steps or _KEPT_STEPS, len(self._cpu_seconds) // 2)  # The first half warms up, or recovers.
        return [seconds * 1e3 for seconds in list(self._cpu_seconds)[-steps:]] if steps else []

    def update(self, instead_ms: list[float] | None) -> bool:
        """Take the steps since the last call as the baseline, or `instead_ms`, and say whether there were either.

        The device must have been synchronized.
        """
        timed, ended_s = list(self._timed), self._last_step_ended or time.perf_counter()
        cpu_clock_ms = [seconds * 1e3 for seconds in self._cpu_seconds]
        self._timed.clear()
        self._cpu_seconds.clear()
        self.pause()
        if times_ms := instead_ms or [step.ms for step in timed]:
            self._times_ms, self._ended_s = times_ms, ended_s
            earlier_ms = cpu_clock_ms[-3 * len(times_ms) : -len(times_ms)]
            self._earlier_slowest_ms = heapq.nlargest(_KEPT_EARLIER_STEPS, earlier_ms)
        return bool(times_ms)
