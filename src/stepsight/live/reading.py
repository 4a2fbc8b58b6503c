"""What the counters read over a span of time, and the steps that ran in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Activity(NamedTuple):
    """One GPU's means. None was not measured."""

    tensor_active_pct: float | None = None
    sm_active_pct: float | None = None
    dram_active_pct: float | None = None
    pcie_rx_gb_per_s: float | None = None
    pcie_tx_gb_per_s: float | None = None
    tensor_tflops_estimate: float | None = None


class Reading(NamedTuple):
    """Each GPU's means over one span of time, and the steps that ran in it."""

    gpus: dict[str, Activity]  # By UUID.
    seconds: float
    first_step: int
    last_step: int
    global_step: int  # The last step's place on the tracker's axis.
    ended_at: float  # Unix time.

    def scalars(self, prefix: str = "stepsight") -> dict[str, float]:
        """Over several GPUs, percentages are means and rates are sums."""
        figures: dict[str, float] = {}
        for name, values in zip(Activity._fields, zip(*self.gpus.values(), strict=True), strict=False):
            if None not in values:
                figures[name] = round(sum(values) / (len(values) if name.endswith("_pct") else 1), 4)
        figures |= {"first_step": self.first_step, "last_step": self.last_step, "seconds": round(self.seconds, 3)}
        return {f"{prefix}/live/{name}": value for name, value in figures.items()}


def mean(weighted: Iterable[tuple[Activity, float]]) -> Activity:
    activities, weights = zip(*weighted, strict=True)
    means = []
    for values in zip(*activities, strict=True):
        known = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None]
        total = sum(weight for _, weight in known)
        means.append(sum(value * weight for value, weight in known) / total if total else None)
    return Activity(*means)


def merge(readings: Sequence[Reading]) -> Reading:
    """One reading in place of several that follow each other."""
    by_gpu = defaultdict(list)
    for reading in readings:
        for uuid, activity in reading.gpus.items():
            by_gpu[uuid].append((activity, reading.seconds))
    return readings[-1]._replace(
        gpus={uuid: mean(weighted) for uuid, weighted in by_gpu.items()},
        seconds=sum(reading.seconds for reading in readings),
        first_step=readings[0].first_step,
    )
