"""One side of a comparison: a summary, with what its totals are divided by."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stepsight.analysis.noise import Estimate
from stepsight.summary import Summary
from stepsight.summary.comparison import Side, Unit
from stepsight.summary.figures import Phase
from stepsight.summary.headline import unprofiled_latency_ms
from stepsight.summary.spread import Spread


@dataclass(frozen=True)
class Run:
    """A summary and the path that it came from. It turns totals into figures per step, call or launch."""

    summary: Summary
    path: str

    @property
    def is_ncu(self) -> bool:
        return self.summary.source.tool == "ncu"

    @property
    def has_gpu(self) -> bool:
        return self.summary.gpu.kernel_count is not None or bool(self.summary.kernel_rows)

    @property
    def unit(self) -> Unit:
        if self.summary.serving:
            return "call"
        if positive(self.summary.steps.count) or positive(self.summary.steps.mean_ms):
            return "step"
        return "launch" if self.is_ncu else "capture"

    @property
    def spread(self) -> Spread:
        return self.summary.spread or Spread()

    @property
    def profiled_ms(self) -> float | None:
        """The mean step or the median latency in the window."""
        summary = self.summary
        if summary.serving:
            return positive(summary.serving.latency.p50_ms)
        return positive(self.per_unit(summary.window_ms) if summary.steps.mean_ms is None else summary.steps.mean_ms)

    @property
    def unprofiled_ms(self) -> float | None:
        """The same with no profiler."""
        summary = self.summary
        return positive(unprofiled_latency_ms(summary.serving) if summary.serving else summary.unprofiled.step_ms)

    @property
    def phases(self) -> dict[str, Phase]:
        """Per unit."""
        if self.summary.serving:
            return self.summary.serving.phases
        return {
            name: Phase(phase.host_ms * self.scale, self.per_unit(phase.gpu_ms), self.per_unit(phase.copy_ms))
            for name, phase in self.summary.phases.items()
        }

    @property
    def scale(self) -> float:
        """From a total to its share of one unit. Part of a server's work can be for calls outside the window."""
        summary, steps = self.summary, self.summary.steps
        if served := summary.serving:
            return (served.own_share_pct or 100) / 100 / max(served.calls, 1)
        if count := positive(steps.count):
            return 1 / count
        mean, window = positive(steps.mean_ms), positive(summary.window_ms)
        return mean / window if mean and window else 1

    def per_unit(self, total: float | None) -> float | None:
        return None if total is None else total * self.scale

    def estimate(self, ms: float, error_pct: float | None) -> Estimate:
        return Estimate(ms, error_pct, self.spread.degrees_of_freedom)

    def side(self, unprofiled: bool) -> Side:
        summary = self.summary
        count = summary.gpu.kernel_count if self.unit == "launch" else summary.steps.count
        step_ms = (summary.steps.baseline_blocks_ms or []) if unprofiled else self.spread.step_ms
        return Side(self.path, summary.source.tool, summary.gpu.devices, self.unit, count, step_ms)


def positive(value: float | None) -> float | None:
    """A stored summary may have been edited, so a time or count is checked before anything is divided by it."""
    return value if value is not None and 0 < value < math.inf else None
