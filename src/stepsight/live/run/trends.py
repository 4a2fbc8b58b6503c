"""A step time that drifts and memory that creeps, found by comparing the quarters of a run."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from stepsight.summary.formats import as_ms, as_size
from stepsight.summary.run import Trend

STEP_MS, CPU_MEMORY, GPU_MEMORY = "step_ms", "cpu_memory_bytes", "gpu_memory_bytes"

_MOST_BLOCKS = 128
_WARM_UP_SHARE = 0.1
_FEWEST_STEPS, _FEWEST_MEMORY_READINGS = 40, 12
_LEAST_DRIFT, _LEAST_DRIFT_MS, _NOISE = 1.2, 0.5, 1.05
_LEAST_CREEP, _LEAST_CREEP_BYTES = 1.02, 32 * 2**20
_LEAST_SHARE_OF_CREEP = 0.15  # In each quarter. A window or a first validation raises memory only once.


class Block(NamedTuple):
    """Some consecutive values."""

    first_step: int
    last_step: int
    size: int
    total: float


class Series:
    """A figure over a whole run, in blocks of equal size. When there are too many, each two become one."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._block_size = 1
        self._first_step = self._last_step = self._size = 0  # These describe the block that is being filled.
        self._total = 0.0

    def add(self, step: int, value: float) -> None:
        if not self._size:
            self._first_step = step
        self._last_step = step
        self._size += 1
        self._total += value
        if self._size < self._block_size:
            return
        self._blocks.append(Block(self._first_step, step, self._size, self._total))
        self._size, self._total = 0, 0.0
        if len(self._blocks) == _MOST_BLOCKS:
            pairs = zip(self._blocks[::2], self._blocks[1::2], strict=True)
            self._blocks = [Block(a.first_step, b.last_step, a.size + b.size, a.total + b.total) for a, b in pairs]
            self._block_size *= 2

    def blocks(self, without: Mapping[int, float] | None = None) -> list[Block]:
        """`without` has amounts to take off, by their step."""
        blocks = list(self._blocks)
        if self._size:
            blocks.append(Block(self._first_step, self._last_step, self._size, self._total))
        for step, amount in (without or {}).items():
            for index, block in enumerate(blocks):
                if block.first_step <= step <= block.last_step:
                    blocks[index] = block._replace(total=max(block.total - amount, 0))
        return blocks


def mean_of(blocks: list[Block]) -> float:
    return sum(block.total for block in blocks) / sum(block.size for block in blocks)


def drift(blocks: list[Block]) -> Trend | None:
    """A loop that syncs now and then can mislead a mean or a median, so both have to show it."""
    if len(blocks) < _FEWEST_STEPS:
        return None
    quarters = _quarters(blocks)
    means = [mean_of(each) for each in quarters]
    for levels in (means, [_median_of(each) for each in quarters]):
        first, last = levels[0], levels[-1]
        has_risen = last >= max(first * _LEAST_DRIFT, first + _LEAST_DRIFT_MS)
        if not has_risen or first > min(levels) * _NOISE or last < max(levels) / _NOISE:
            return None
    return _trend(STEP_MS, quarters, means)


def creep(name: str, blocks: list[Block]) -> Trend | None:
    if len(blocks) < _FEWEST_MEMORY_READINGS:
        return None
    quarters = _quarters(blocks)
    levels = [_median_of(each) for each in quarters]
    growth = levels[-1] - levels[0]
    if growth < _LEAST_CREEP_BYTES or levels[-1] < levels[0] * _LEAST_CREEP:
        return None
    is_steady = all(later - earlier >= growth * _LEAST_SHARE_OF_CREEP for earlier, later in pairwise(levels))
    return _trend(name, quarters, levels) if is_steady else None


def describe(trend: Trend) -> str:
    subject, show = {
        STEP_MS: ("The step time is growing", as_ms),
        CPU_MEMORY: ("CPU memory use is growing", as_size),
        GPU_MEMORY: ("GPU memory use is growing", as_size),
    }[trend.name]
    return (
        f"{subject}: {show(trend.first)} around step {trend.first_step}, {show(trend.last)} around {trend.last_step}."
    )


def _quarters(blocks: list[Block]) -> list[list[Block]]:
    kept = blocks[int(len(blocks) * _WARM_UP_SHARE) :]
    return [kept[len(kept) * index // 4 : len(kept) * (index + 1) // 4] for index in range(4)]


def _median_of(blocks: list[Block]) -> float:
    return median(block.total / block.size for block in blocks)


def _trend(name: str, quarters: list[list[Block]], levels: list[float]) -> Trend:
    first, last = ((each[0].first_step + each[-1].last_step) // 2 for each in (quarters[0], quarters[-1]))
    return Trend(name=name, first_step=first, last_step=last, first=round(levels[0], 3), last=round(levels[-1], 3))
