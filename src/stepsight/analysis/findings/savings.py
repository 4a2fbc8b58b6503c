"""From the time that a fix takes off each kernel to the time that it takes off the step."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepsight.analysis.findings.losses import Losses
from stepsight.analysis.model.workload import Workload


@dataclass(frozen=True)
class Saving:
    """What a fix takes away from each row of a `Workload`. Where it makes a kernel slower, `ms` is negative."""

    ms: pd.Series[float]
    launches: pd.Series[float]

    @classmethod
    def of(cls, work: Workload, after_ms: pd.Series[float], *, removed: pd.Series[bool] | None = None) -> Saving:
        """`after_ms` is NaN for kernels that stay as they are. Those that are `removed` are not launched any more."""
        launches = work.rows["launches"]
        return cls((work.ms - after_ms).fillna(0), launches * 0 if removed is None else launches.where(removed, 0))


def together(savings: list[Saving]) -> Saving:
    """Several fixes at once. Each kernel gains what the best of them gives it, so no time is won twice."""
    ms, launches = np.stack([each.ms for each in savings]), np.stack([each.launches for each in savings])
    best, worst = ms.max(axis=0), ms.min(axis=0)
    return Saving(pd.Series(np.where(best > 0, best, worst)), pd.Series(launches.max(axis=0)))


@dataclass(frozen=True)
class Gain:
    """A saving's effect on the window, in ms on one GPU."""

    kernel_ms: float
    idle_ms: float  # Idle time that goes too, since the CPU has less to launch.
    most_ms: float  # Past this gain, the CPU's launches are the limit.


def gain_of(saving: Saving, work: Workload, losses: Losses | None) -> Gain:
    """The CPU's time is taken to be in proportion to the kernels that it launches."""
    if losses is None:
        return Gain(kernel_ms=saving.ms.sum(), idle_ms=0, most_ms=math.inf)
    in_host_code = losses.launch_ms * losses.share_in_long_gaps  # Launching less doesn't shorten the job's own Python.
    launching_ms = max(losses.unprofiled_ms - losses.slack_ms - losses.input_ms - in_host_code, 0)
    removed = saving.launches.sum() / max(work.rows["launches"].sum(), 1)
    return Gain(
        kernel_ms=saving.ms.sum() * losses.kernel_scale,
        idle_ms=max(losses.launch_ms - in_host_code - losses.doubtful_ms, 0) * removed,
        most_ms=losses.slack_ms + launching_ms * removed,
    )
