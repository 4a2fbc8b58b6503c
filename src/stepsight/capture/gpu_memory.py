"""The memory of the job's main GPU, as torch's allocator counts it. Its statistics are only ever read."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from stepsight.capture import device


def main_gpu() -> int | None:
    """The one on which the job has had the most memory, if it has had any."""
    peaks = {gpu: device.allocator_totals([gpu]).peak_reserved_bytes for gpu in device.in_use()}
    return max((gpu for gpu, peak in peaks.items() if peak), key=peaks.__getitem__, default=None)


def allocated_bytes(gpu: int | None) -> int:
    return 0 if gpu is None else int(_statistics(gpu)["allocated_bytes"]["all"]["current"])


def peak_bytes(gpus: list[int]) -> int:
    """On the fullest of these GPUs. Any thread may ask, since it makes no CUDA call."""
    with suppress(RuntimeError):  # An allocator that the job has plugged in keeps no statistics.
        return max((int(_statistics(gpu)["allocated_bytes"]["all"]["peak"]) for gpu in gpus), default=0)
    return 0


def retries() -> int:
    """How often the allocator has found no room, emptied its cache, and tried again."""
    return 0 if (gpu := main_gpu()) is None else int(_statistics(gpu)["num_alloc_retries"])


def memory_facts() -> dict[str, int]:
    if (gpu := main_gpu()) is None:
        return {}
    statistics = _statistics(gpu)
    peak, reserved = statistics["allocated_bytes"]["all"]["peak"], statistics["reserved_bytes"]["all"]["current"]
    facts = {"peak_bytes": peak, "reserved_bytes": reserved, "retries": statistics["num_alloc_retries"]}
    with suppress(RuntimeError):  # CUDA refuses after a fault.
        free, facts["capacity_bytes"] = device.cuda().mem_get_info(gpu)
        limit = min(free + reserved, int(facts["capacity_bytes"] * _allowed_fraction(gpu)))
        facts["headroom_bytes"] = max(limit - peak, 0)
    return facts


def _statistics(gpu: int) -> Any:
    return device.cuda().memory_stats_as_nested_dict(gpu)


def _allowed_fraction(gpu: int) -> float:
    """What the job gave `set_per_process_memory_fraction`. Older versions of torch don't say."""
    read = getattr(device.cuda(), "get_per_process_memory_fraction", None)
    return 1.0 if read is None else float(read(gpu))
