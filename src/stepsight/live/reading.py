"""How a span of time went: the GPUs' counters, and the figures of the steps that ran in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Activity(NamedTuple):
    """One GPU's means. None was not measured."""

    tensor_active_pct: float | None = None
    sm_active_pct: float | None = None
    dram_active_pct: float | None = None
    pcie_rx_gb_per_s: float | None = None
    pcie_tx_gb_per_s: float | None = None
    tensor_tflops_estimate: float | None = None


class StepFigures(NamedTuple):
    """Of this rank's unprofiled steps. None was not measured."""

    step_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu_pct: float | None = None
    data_wait_pct: float | None = None
    memory_peak_gb: float | None = None
    timed_steps: int | None = None  # How many steps the means are over.


class Reading(NamedTuple):
    """Each GPU's means over one span of time, and the steps that ran in it."""

    gpus: dict[str, Activity]  # By UUID. It is empty where there are no counters.
    seconds: float
    first_step: int
    last_step: int
    global_step: int  # The last step's place on the tracker's axis.
    ended_at: float  # Unix time.
    steps: StepFigures = StepFigures()  # A server has none.

    @property
    def is_empty(self) -> bool:
        return not self.gpus and self.steps == StepFigures()

    def scalars(self, prefix: str = "stepsight") -> dict[str, float]:
        """Over several GPUs, percentages are means and rates are sums."""
        figures = {name: round(value, 4) for name, value in self.steps._asdict().items() if value is not None}
        for name, values in zip(Activity._fields, zip(*self.gpus.values(), strict=True), strict=False):
            if None not in values:
                figures[name] = round(sum(values) / (len(values) if name.endswith("_pct") else 1), 4)
        figures |= {"first_step": self.first_step, "last_step": self.last_step, "seconds": round(self.seconds, 3)}
        return {f"{prefix}/live/{name}": value for name, value in figures.items()}


def mean(weighted: Iterable[tuple[Activity, float]]) -> Activity:
    return Activity(*_means(weighted))


def _means(weighted: Iterable[tuple[Sequence[float | None], float]]) -> list[Any]:
    """Of each column, over the rows that have it."""
    rows, weights = zip(*weighted, strict=True)
    means = []
    for values in zip(*rows, strict=True):
        known = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None]
        total = sum(weight for _, weight in known)
        means.append(sum(value * weight for value, weight in known) / total if total else None)
    return means


def _merge_steps(parts: Sequence[StepFigures]) -> StepFigures:
    """Rates and shares are weighted by the time in steps."""
    times_ms = [(part.step_ms or 0) * (part.timed_steps or 0) for part in parts]
    steps = sum(part.timed_steps or 0 for part in parts)
    return StepFigures(*_means(zip(parts, times_ms, strict=True)))._replace(
        step_ms=sum(times_ms) / steps if steps else None,
        memory_peak_gb=max(filter(None, (part.memory_peak_gb for part in parts)), default=None),
        timed_steps=steps or None,
    )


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
        steps=_merge_steps([reading.steps for reading in readings]),
    )
