"""The unprofiled step time, from CUDA events, so that it follows the GPU without waiting for it."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from stepsight.capture import device

_KEPT_STEPS = 1000


@dataclass
class _Run:
    """Consecutive steps, on one GPU's clock or, with no GPU, the CPU's."""

    gpu: int | None
    start: Any
    end: Any = None
    steps: int = 0

    @property
    def ms(self) -> float:
        return float((self.end - self.start) * 1e3 if self.gpu is None else self.start.elapsed_time(self.end))


def _now(gpu: int | None) -> Any:
    if gpu is None:
        return time.perf_counter()
    event = device.cuda().Event(enable_timing=True)
    event.record(device.cuda().current_stream(gpu))
    return event


class Baseline:
    """Times a loop's unprofiled steps, to compare a window with.

    The steps just before a scheduled window are timed on the GPU. A triggered window comes with no warning, so every
    step is timed on the CPU's clock too.

    Attributes:
        step_ms: The latest baseline, as of the last `update`.
    """

    def __init__(self) -> None:
        self.step_ms: float | None = None
        self._runs: list[_Run] = []
        self._current: _Run | None = None
        self._last_step_ended: float | None = None
        self._cpu_seconds: deque[float] = deque(maxlen=_KEPT_STEPS)

    @property
    def facts(self) -> dict[str, object]:
        """What a window's mark says of the baseline."""
        return {"baseline_ms": self.step_ms}

    def begin_step(self) -> None:
        """Call only for the steps that are to be timed on the GPU."""
        if self._current is None:
            gpu = next(iter(device.in_use()), None)
            self._current = _Run(gpu, _now(gpu))
            self._runs.append(self._current)

    def end_step(self) -> float | None:
        """Call for every unprofiled step. Returns the seconds since the one before it ended, if it follows one."""
        if self._current is not None:
            self._current.end = _now(self._current.gpu)
            self._current.steps += 1
        began, self._last_step_ended = self._last_step_ended, time.perf_counter()
        if began is None:
            return None
        self._cpu_seconds.append(self._last_step_ended - began)
        return self._cpu_seconds[-1]

    def pause(self) -> None:
        self._current = self._last_step_ended = None

    def cpu_clock_ms(self, most_steps: int | None) -> float | None:
        """The mean of recent steps. Over many of them, the CPU can't be far ahead of the GPU."""
        steps = min(most_steps or _KEPT_STEPS, len(self._cpu_seconds) // 2)  # The first half warms up, or recovers.
        return round(sum(list(self._cpu_seconds)[-steps:]) / steps * 1e3, 4) if steps else None

    def update(self, instead_ms: float | None) -> bool:
        """Set `step_ms` from the steps since the last call, or to `instead_ms`, and say whether there was either.

        The device must have been synchronized.
        """
        runs, self._runs = [run for run in self._runs if run.steps], []
        self._cpu_seconds.clear()
        self.pause()
        timed_ms = round(sum(run.ms for run in runs) / sum(run.steps for run in runs), 4) if runs else None
        new_ms = instead_ms or timed_ms
        self.step_ms = new_ms or self.step_ms
        return bool(new_ms)
