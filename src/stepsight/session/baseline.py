"""The unprofiled step time, from CUDA events, so that it follows the GPU without waiting for it."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from stepsight.capture import device

_KEPT_LAPS = 1000


@dataclass
class _Run:
    """Consecutive steps, on one GPU's clock or, with no GPU, the host's."""

    gpu: int | None
    start: Any
    end: Any = None
    steps: int = 0


def _now(gpu: int | None) -> Any:
    if gpu is None:
        return time.perf_counter()
    event = device.cuda().Event(enable_timing=True)
    event.record(device.cuda().current_stream(gpu))
    return event


class Baseline:
    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._current: _Run | None = None
        self._lap_began: float | None = None
        self._laps: deque[float] = deque(maxlen=_KEPT_LAPS)

    def begin_step(self) -> None:
        if self._current is None:
            gpu = next(iter(device.in_use()), None)
            self._current = _Run(gpu, _now(gpu))
            self._runs.append(self._current)

    def end_step(self) -> None:
        if self._current is not None:
            self._current.end = _now(self._current.gpu)
            self._current.steps += 1

    def lap(self) -> float | None:
        """The host's seconds from the end of one unprofiled step to the end of the next."""
        began, self._lap_began = self._lap_began, time.perf_counter()
        if began is None:
            return None
        self._laps.append(self._lap_began - began)
        return self._laps[-1]

    def recent_ms(self, most: int | None) -> float | None:
        """For a window that came with no warning. Over many steps, the host can't be far ahead of the GPU's pace."""
        steps = min(most or _KEPT_LAPS, len(self._laps) // 2)  # The first half warms up, or recovers.
        return round(sum(list(self._laps)[-steps:]) / steps * 1e3, 4) if steps else None

    def pause(self) -> None:
        self._current = self._lap_began = None

    def take_ms(self) -> float | None:
        """The mean step time since the last call. The device must have been synchronized."""
        runs = [run for run in self._runs if run.steps]
        self._runs = []
        self._laps.clear()
        self.pause()
        total = sum((run.end - run.start) * 1e3 if run.gpu is None else run.start.elapsed_time(run.end) for run in runs)
        return round(total / sum(run.steps for run in runs), 4) if runs else None
