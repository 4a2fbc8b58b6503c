"""Weights & Biases: the scalars, the kernel table, and the window's files as an artifact."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

from stepsight.live.reading import Reading
from stepsight.messages import Warner
from stepsight.report import counters
from stepsight.report.view import TENSOR_CORE_WORDS
from stepsight.summary import Summary
from stepsight.trackers.scalars import axis_step, scalars
from stepsight.trackers.wandb_rows import AXIS, Rows

MAX_KERNEL_ROWS = 1000
PATIENCE_S = 2
# Settings for a process that logs on a job's behalf.
NOTHING_ABOUT_THIS_PROCESS: dict[str, Any] = {
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "console": "off",
    "silent": True,
}

_NCU_COLUMNS = (
    "verdict",
    "compute_pct",
    "memory_pct",
    "achieved_occupancy_pct",
    "occupancy_limit",
    "dram_gb_per_s",
    "l1_hit_pct",
    "l2_hit_pct",
    "excessive_sectors_pct",
)


class WandbTracker:
    def __init__(self, run: Any, prefix: str, counter_is_free: bool, warner: Warner) -> None:
        """`counter_is_free` says that the run's own step counter is not the user's axis."""
        self.run, self._prefix, self._counter_is_free = run, prefix, counter_is_free
        self._warner = warner
        self.rows = Rows.of(run)

    def __str__(self) -> str:
        return "W&B"

    def log(self, summary: Summary, files: list[Path]) -> None:
        """Tables and artifacts ask the server before they are queued, so the job waits only briefly for them."""
        self.rows.background.start(partial(self.log_now, summary, files), self._warner, "log a window to W&B")
        self.rows.background.wait(PATIENCE_S)

    def log_live(self, reading: Reading) -> None:
        add = partial(self.rows.add_live, reading, self._prefix, self._counter_is_free)
        self.rows.background.start(add, self._warner, "log live counters to W&B")

    def log_now(self, summary: Summary, files: list[Path]) -> None:
        import wandb

        figures = scalars(summary, self._prefix)
        row: dict[str, Any] = dict(figures)
        if summary.kernel_rows:
            row[f"{self._prefix}/kernels"] = wandb.Table(**_kernel_table(summary))
        if (step := axis_step(summary)) is not None:
            row[AXIS] = step
            self.rows.define_axis("stepsight")
        self.rows.add(row, self._counter_is_free)
        self.run.summary.update(figures)  # Shown at once, even if the row waits.

        artifact = wandb.Artifact(re.sub(r"[^\w.-]", "-", f"stepsight-{self.run.id}", flags=re.ASCII), type="profile")
        artifact.metadata.update(figures)
        for file in files:
            artifact.add_file(str(file))
        self.run.log_artifact(artifact)


def _kernel_table(summary: Summary) -> dict[str, Any]:
    unit = f"_per_{summary.unit}" if summary.unit else ""
    columns = ["kernel", f"ms{unit}", f"count{unit}", "tensor_core", "tensor_active_pct", "occupancy_pct", "name"]
    data = [
        [
            kernel.short_name,
            summary.per_step(kernel.ms),
            summary.per_step(kernel.count),
            TENSOR_CORE_WORDS[kernel.tensor_core],
            kernel.tensor_active_pct,
            kernel.theoretical_occupancy_pct,
            kernel.name,
        ]
        for kernel in summary.kernel_rows[:MAX_KERNEL_ROWS]
    ]
    if summary.ncu is not None:
        columns[-1:-1] = [*_NCU_COLUMNS, "stalls", "advice"]
        for row, kernel in zip(data, summary.kernel_rows, strict=False):
            advice = "; ".join(map(counters.advice_title, kernel.advice or ())) or None
            row[-1:-1] = [*(getattr(kernel, column) for column in _NCU_COLUMNS), counters.stalls(kernel), advice]
    return {"columns": columns, "data": data}
