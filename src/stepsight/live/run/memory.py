"""The figures in which a leak shows. Reading them makes no CUDA call, and resets nothing."""

from __future__ import annotations

from contextlib import suppress

import psutil

from stepsight.capture import device
from stepsight.live.run.trends import CPU_MEMORY, GPU_MEMORY


def read_memory() -> dict[str, int]:
    """Mapped files are left out, since they grow as a data set is read. A GPU's peak doesn't swing within a step."""
    process = psutil.Process().memory_info()
    readings = {CPU_MEMORY: process.rss - getattr(process, "shared", 0)}
    if (cuda := device.cuda()) is not None:
        with suppress(RuntimeError):  # An allocator that the job has plugged in keeps no statistics.
            statistics = map(cuda.memory_stats_as_nested_dict, range(cuda.device_count()))
            readings[GPU_MEMORY] = sum(each["allocated_bytes"]["all"]["peak"] for each in statistics)
    return readings
