"""Timing the job by CUDA events, which follow the GPU without waiting for it. With no GPU, the CPU's clock serves."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from stepsight.capture import device


class Interval(NamedTuple):
    """From one `moment` to another."""

    gpu: int | None
    start: Any
    end: Any

    @property
    def is_over(self) -> bool:
        """Whether the GPU has reached its end. Only then is there a time."""
        return self.gpu is None or bool(self.start.query() and self.end.query())

    @property
    def ms(self) -> float:
        return float((self.end - self.start) * 1e3 if self.gpu is None else self.start.elapsed_time(self.end))


def moment(gpu: int | None) -> Any:
    """When the GPU is done with the work that has been queued so far. With no GPU, now."""
    if gpu is None:
        return time.perf_counter()
    event = device.cuda().Event(enable_timing=True)
    event.record(device.cuda().current_stream(gpu))
    return event
