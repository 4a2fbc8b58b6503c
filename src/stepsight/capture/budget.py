"""A window's budget: how much torch's profiler may record.

Recording is cheap. The cost comes when the profiler stops, and spends about ten times the memory, and all of the stall,
on turning its records into a trace. torch doesn't say how many records it has, so their size is estimated in two ways,
and the larger estimate counts:

- From the GPU allocations, since an eager operator makes about one. This is prompt, but it misses CUDA graphs.
- From the growth of the heap. This misses nothing, but the job's own memory comes and goes there too.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stepsight.capture import device
from stepsight.system.memory import heap_bytes
from stepsight.system.messages import attempt_quietly
from stepsight.system.wakeups import StopEvent

SPENT = "the window reached its memory limit, max_memory_gb"

# The bytes of records for each GB of `max_memory_gb`. A training job's are set by the stall, which a server is spared.
_TRAINING_BYTES_PER_GB = 40e6
_SERVER_BYTES_PER_GB = 90e6

_KERNEL_BYTES = 330  # With its launch.
_RANGE_BYTES = 500
_SERVER_RANGE_BYTES = 180  # A line of stepsight's own log, which torch doesn't record.
_OPERATOR_BYTES = 2500  # With the operators that it calls, their shapes, and its kernel.
_MOST_BYTES_PER_S = 400e6  # Operators can't be recorded faster than this.
_MOST_HELD_GPU_BYTES = 1e9

_POLL_S = 0.025
_SERVER_POLL_S, _SERVER_READINGS = 0.05, 10


class StepBudget:
    """The budget of a window of steps. The job's thread tells it of the steps, and a thread of its own watches.

    The two share no lock, which a fork or a signal handler could find held. A race only blurs an estimate.

    Attributes:
        is_spent: Whether recording has been cut off, or should be at once.
        timed_steps_have_operators: Whether the profiler now records operators outside the detail too.
    """

    def __init__(self, max_memory_gb: float | None) -> None:
        self._limit = math.inf if max_memory_gb is None else max_memory_gb * _TRAINING_BYTES_PER_GB
        self._gpus = device.in_use()
        self._stopping = StopEvent()
        self._thread: threading.Thread | None = None
        self.is_spent = self.timed_steps_have_operators = False

        self._totals = self._first_totals = device.allocator_totals(self._gpus)
        self._counts_kernels = False
        self._counted_bytes = 0  # The estimate from allocations and ranges.
        self._steps = 0
        self._step_began, self._step_seconds = time.monotonic(), 0.0

        self._heap_growth = 0  # From one step's end to another's, where the job's own memory is about the same.
        self._heap_at_step_end: int | None = None
        self._heap_peak = 0  # In this step.
        self._heap_swing = 0  # How far the job's own memory has risen, within a step, above what it ends with.

        self._detail: _DetailStart | None = None  # While operators are recorded.
        self._spare_gpu_bytes = min(device.free_bytes(self._gpus) / 4, _MOST_HELD_GPU_BYTES)

    def watch(self, cut: Callable[[], None]) -> None:
        """Once the budget is spent, `cut` is called on another thread, again and again until `stop`."""
        self._totals = device.allocator_totals(self._gpus)
        self._thread = threading.Thread(target=self._run, args=(cut,), name="stepsight-budget", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def count_kernels(self, on: bool) -> None:
        """Say whether the profiler is tracing CUDA, and keeps its records in this process."""
        self._counts_kernels, self._heap_at_step_end = on, None
        self._heap_peak, self._step_began = 0, time.monotonic()

    def count_range(self) -> None:
        self._counted_bytes += _RANGE_BYTES

    def end_timed_step(self) -> None:
        heap, now = heap_bytes(), time.monotonic()
        is_recording = self.timed_steps_have_operators or (self._gpus and self._counts_kernels)
        if self._heap_at_step_end is not None and is_recording:
            self._heap_growth += heap - self._heap_at_step_end
        self._heap_swing = max(self._heap_swing, self._heap_peak - heap)
        self._heap_at_step_end, self._heap_peak = heap, 0
        self._step_began, self._step_seconds = now, now - self._step_began
        self._steps += 1

    def has_room_for_a_step(self) -> bool:
        """Whether one more like the timed steps so far would fit."""
        return not self.is_spent and self._recorded_bytes() * (1 + 1 / max(self._steps, 1)) <= self._limit

    def has_room_for_all_operators(self) -> bool:
        """Whether a whole step's operators are sure to fit."""
        if self._gpus:
            needed = self._per_step().allocations * _OPERATOR_BYTES
        else:
            needed = int(self._step_seconds * _MOST_BYTES_PER_S)
        return self._recorded_bytes() + needed <= self._limit

    def has_room_for_all_tensors(self) -> bool:
        """Whether the GPU could hold every tensor of a step at once."""
        return self._per_step().allocated_bytes <= device.free_bytes(self._gpus) / 2

    def count_operators(self, on: bool) -> None:
        """Say whether the profiler is recording operators and their shapes."""
        self._detail = None
        if on:
            self._detail = _DetailStart(
                at=time.monotonic(),
                heap_ceiling=heap_bytes() + self._heap_swing,
                gpu_ceiling=device.allocator_totals(self._gpus).peak_reserved_bytes + self._spare_gpu_bytes,
            )

    def _run(self, cut: Callable[[], None]) -> None:
        with attempt_quietly("watch the window's memory use"):
            while not self._stopping.wait(_POLL_S):
                if self.is_spent or self._is_over():
                    self.is_spent = True
                    cut()

    def _is_over(self) -> bool:
        self._count_allocations()
        heap, detail = heap_bytes(), self._detail
        if detail is None:
            self._heap_peak = max(self._heap_peak, heap)
            return self._counted_bytes > self._limit
        operator_bytes = min(heap - detail.heap_ceiling, (time.monotonic() - detail.at) * _MOST_BYTES_PER_S)
        holds_tensors = self._totals.peak_reserved_bytes > detail.gpu_ceiling
        return holds_tensors or max(self._counted_bytes, self._heap_growth + operator_bytes) > self._limit

    def _count_allocations(self) -> None:
        before, self._totals = self._totals, device.allocator_totals(self._gpus)
        allocations = max(self._totals.allocations - before.allocations, 0)  # The job can reset the statistics.
        if self._detail is not None or self.timed_steps_have_operators:
            self._counted_bytes += allocations * _OPERATOR_BYTES
        elif self._counts_kernels:
            self._counted_bytes += allocations * _KERNEL_BYTES

    def _recorded_bytes(self) -> int:
        return max(self._counted_bytes, self._heap_growth)

    def _per_step(self) -> device.AllocatorTotals:
        now, steps = device.allocator_totals(self._gpus), max(self._steps, 1)
        return device.AllocatorTotals(
            *((end - start) // steps for start, end in zip(self._first_totals, now, strict=True))
        )


class _DetailStart(NamedTuple):
    """When recording of operators began, and the most memory that the job needs for itself."""

    at: float
    heap_ceiling: int
    gpu_ceiling: float


class ServerBudget:
    """The budget of a window of calls. Make it once the profiler has started, and ask it often."""

    def __init__(self, max_memory_gb: float | None) -> None:
        self._limit = math.inf if max_memory_gb is None else max_memory_gb * _SERVER_BYTES_PER_GB
        self._gpus = device.in_use()
        self._first_allocations = device.allocator_totals(self._gpus).allocations
        self._first_heap = heap_bytes()
        self._heap_readings = deque([self._first_heap], maxlen=_SERVER_READINGS)
        self._next_reading_at = 0.0

    def is_spent(self, ranges: int) -> bool:
        """Whether the window holds too much, given the number of ranges that it has logged."""
        return ranges * _SERVER_RANGE_BYTES > self._limit or self._has_too_many_kernels()

    def _has_too_many_kernels(self) -> bool:
        """A request's own memory comes and goes, so the least of the latest readings of the heap counts."""
        if not self._gpus or time.monotonic() < self._next_reading_at:
            return False
        self._next_reading_at = time.monotonic() + _SERVER_POLL_S
        self._heap_readings.append(heap_bytes())
        allocations = device.allocator_totals(self._gpus).allocations - self._first_allocations
        return max(allocations * _KERNEL_BYTES, min(self._heap_readings) - self._first_heap) > self._limit
