"""Weights & Biases: the scalars, tables, charts and report, and the window's files as an artifact."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

from stepsight.errors import describe
from stepsight.live.reading import Reading
from stepsight.system.messages import Warner, log_failure
from stepsight.summary.retention import hold_for_upload, releasing
from stepsight.summary import Summary
from stepsight.trackers.background import PATIENCE_S
from stepsight.trackers.scalars import axis_step, finding_figures, scalars, words
from stepsight.trackers.store import KEPT, later_command
from stepsight.trackers.tables import charts, page, tables
from stepsight.trackers.wandb.rows import AXIS, Rows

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
        send = partial(self._log_or_warn, summary, files, hold_for_upload(files))
        self.rows.background.start(send, self._warner, "log a window to W&B")
        self.rows.background.wait(PATIENCE_S)

    def log_live(self, reading: Reading) -> None:
        add = partial(self.rows.add_live, reading, self._prefix, self._counter_is_free)
        self.rows.background.start(add, self._warner, "log live counters to W&B")

    def send(self, summary: Summary, files: list[Path]) -> None:
        import wandb

        figures, prefix = scalars(summary, self._prefix), self._prefix
        # Even where they are None, or the run's summary would keep an earlier window's.
        figures_now = {f"{prefix}/{key}": value for key, value in finding_figures(summary).items()} | figures
        self.run.summary.update(figures_now | words(summary, prefix))  # Shown at once, even if the row waits.
        if summary.findings is None:
            self.run.summary.update(dict.fromkeys((f"{prefix}/findings", f"{prefix}/charts/gains_table")))

        row = figures_now | {f"{prefix}/{key}": panel for key, panel in _panels(summary, files).items()}
        if (step := axis_step(summary)) is not None:
            row[AXIS] = step
            self.rows.define_axis(prefix)
        self.rows.add(row, self._counter_is_free)

        artifact = wandb.Artifact(re.sub(r"[^\w.-]", "-", f"stepsight-{self.run.id}", flags=re.ASCII), type="profile")
        artifact.metadata.update(figures)
        for file in files:
            artifact.add_file(str(file))
        self.run.log_artifact(artifact)

    def send_live(self, readings: list[Reading]) -> None:
        for reading in readings:
            self.log_live(reading)

    def _log_or_warn(self, summary: Summary, files: list[Path], hold: Path | None) -> None:
        try:
            with releasing(hold):
                self.send(summary, files)
        except Exception as error:
            log_failure("log a window to W&B", error)
            path = f"{self.run.entity or 'ENTITY'}/{self.run.project or 'PROJECT'}/{self.run.id}"
            later = later_command(files[0].parent, "--wandb", path, self._prefix)
            self._warner.warn(f"could not log a window to W&B ({describe(error)}). {KEPT} {later}", kind="W&B")


def _panels(summary: Summary, files: list[Path]) -> dict[str, Any]:
    import wandb

    panels = {name: wandb.Table(columns=table.columns, data=table.data) for name, table in tables(summary).items()}
    panels["report"] = wandb.Html(page(summary, files), inject=False)  # Or it would load a remote style sheet.
    for name, chart in charts(summary).items():
        bars = wandb.Table(columns=["name", "ms"], data=[list(bar) for bar in chart.bars])
        panels[f"charts/{name}"] = wandb.plot.bar(bars, "name", "ms", title=chart.title)
    return panels
