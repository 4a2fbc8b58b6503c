"""Weights & Biases: the scalars, tables, charts and report, and the window's files as an artifact."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.run import Run
from stepsight.system.classes import is_a
from stepsight.trackers.base import Address, BaseTracker, Context, Finder, Send
from stepsight.trackers.glance import run_glance, window_glance
from stepsight.trackers.run import run_scalars, run_tables
from stepsight.trackers.scalars import axis_step, finding_figures, scalars, words
from stepsight.trackers.tables import charts, no_gains, page, tables
from stepsight.trackers.wandb.after_job import WandbReceiver, parse_run_path, resume_and_log
from stepsight.trackers.wandb.rows import AXIS, FINAL_WAIT_S, Rows, when_finishing


class WandbFinder(Finder["WandbTracker"]):
    """Finds the run of a `WandbLogger`, or else `wandb.run`. It starts none in the job's process."""

    has_helper = True

    def recognizes(self, target: Any) -> bool:
        return is_a(target, "WandbLogger") or hasattr(target, "define_metric")

    def for_object(self, target: Any) -> list[WandbTracker]:
        run = target.experiment if is_a(target, "WandbLogger") else target
        if id(run) not in self.trackers:
            has_logger = any(is_a(each, "WandbLogger") and each.experiment is run for each in self.context.given)
            self.trackers[id(run)] = WandbTracker(self.context, run, may_commit=has_logger)
        return [self.trackers[id(run)]]

    def active(self, for_window: bool) -> list[WandbTracker]:
        run = next((each.experiment for each in self.context.loggers if is_a(each, "WandbLogger")), None)
        run = run or getattr(sys.modules.get("wandb"), "run", None)
        return [] if run is None else self.for_object(run)

    def for_name(self, for_window: bool) -> list[WandbTracker]:
        found = self.active(for_window)
        if not found and not self.context.profiles_calls:
            self.context.warner.warn("trackers names W&B, but no run is active. Call wandb.init() before the window.")
        return found


class WandbTracker(BaseTracker):
    """Logs to one W&B run. Tables and artifacts ask the server before wandb queues them, so they can block."""

    finder_class = WandbFinder
    receiver_class = WandbReceiver
    final_wait_s = FINAL_WAIT_S

    def __init__(self, context: Context, run: Any, *, may_commit: bool) -> None:
        """`may_commit` says that the run's step counter is not the user's axis, so stepsight may advance it."""
        self.run, self._rows, self._always_commits = run, Rows.of(run), may_commit
        super().__init__(context, self._rows.queue)

    def __str__(self) -> str:
        return "W&B"

    def send(self, summary: Summary, files: list[Path]) -> None:
        import wandb

        prefix = self.context.prefix
        figures = scalars(summary, prefix)
        earlier = self._rows.window_keys | set(self.run.summary.keys())
        # The run's summary shows each key's last value, so a gain that is no longer known has to be overwritten.
        row = dict.fromkeys(earlier & {f"{prefix}/{name}" for name in finding_figures(summary)}) | figures
        texts = words(summary, prefix)
        self.run.summary.update(row | {key: text for key, text in texts.items() if text})  # Even if the row waits.
        for key in earlier & {key for key, text in texts.items() if not text}:
            del self.run.summary[key]

        step = axis_step(summary)
        self._rows.define(figures, prefix, None if step is None else AXIS)
        row |= _panels(summary, files, prefix, earlier)
        self._rows.window_keys |= set(row)
        self._rows.add(row if step is None else row | {AXIS: step}, self._may_commit())

        artifact = wandb.Artifact(re.sub(r"[^\w.-]", "-", f"stepsight-{self.run.id}", flags=re.ASCII), type="profile")
        artifact.metadata.update(figures)
        for file in files:
            artifact.add_file(str(file))
        self.run.log_artifact(artifact)

    def send_live(self, readings: list[Reading]) -> None:
        """It never raises, since readings that were sent again would be duplicate rows."""
        for reading in readings:
            with self.context.warner.attempt("log live counters to W&B"):
                self._rows.add_live(reading, self.context.prefix, self._may_commit())

    def send_run(self, run: Run) -> None:
        import wandb

        prefix = self.context.prefix
        row: dict[str, Any] = run_scalars(run, prefix)
        self.run.summary.update(row)  # Shown at once, even if the row waits.
        self._rows.define(row, prefix)
        row[f"{prefix}/run/at_a_glance"] = wandb.Html(run_glance(run), inject=False)
        for key, table in run_tables(run).items():
            row[f"{prefix}/{key}"] = wandb.Table(columns=table.columns, data=table.data)
        self._rows.add(row | {AXIS: run.global_step}, self._may_commit())

    def send_alert(self, alert: Alert, step: int) -> None:
        """W&B has a limit of its own on alerts with one title, which would override a short `cooldown_s`."""
        self.run.alert(title=f"stepsight: {alert.title}", text=alert.text, level="WARN", wait_duration=1)

    def retry_command(self, window: Path) -> str:
        path = f"{self.run.entity or 'ENTITY'}/{self.run.project or 'PROJECT'}/{self.run.id}"
        return self.summarize_command(window, "--wandb", path)

    def before_run_finishes(self, callback: Callable[[], None]) -> None:
        self._rows.before_finish.add(callback)

    def hand_over(self, folder: Path) -> Address | None:
        run = self.run
        if run.disabled:
            return None
        finished_file = folder / f"finished-{run.id}"
        when_finishing(run, finished_file.touch)
        identity = {
            "id": run.id,
            "entity": run.entity or None,
            "project": run.project or None,
            "mode": "offline" if run.offline else "online",
            "dir": run.settings.root_dir,
        }
        return {"identity": identity, "finished_file": str(finished_file)}

    def flush(self) -> None:
        self.wait()
        self._rows.flush()

    def _may_commit(self) -> bool:
        """A server may never log a row for stepsight's to join."""
        return self._always_commits or (self.context.in_server() and self._rows.has_only_ours())


def add_to_finished_run(path: str, send: Send, context: Context) -> str:
    """For `stepsight summarize --wandb`. Returns a sentence on where the results went."""
    return resume_and_log(parse_run_path(path), lambda run: send(WandbTracker(context, run, may_commit=True)))


def _panels(summary: Summary, files: list[Path], prefix: str, earlier: set[str]) -> dict[str, Any]:
    """`earlier` has the keys that the run holds already. Each table and each chart costs an artifact."""
    import wandb

    panels: dict[str, Any] = {
        "at_a_glance": wandb.Html(window_glance(summary), inject=False),  # Or it would load a remote style sheet.
        "report": wandb.Html(page(summary, files), inject=False),
    }
    for name, table in tables(summary, had_findings=f"{prefix}/findings" in earlier).items():
        panels[name] = wandb.Table(columns=table.columns, data=table.data)
    drawn = {name: chart for name, chart in charts(summary).items() if name != "categories"}  # The report has it.
    if earlier & {f"{prefix}/charts/gains", f"{prefix}/charts/gains_table"}:
        drawn.setdefault("gains", no_gains(summary))
    for name, chart in drawn.items():
        bars = wandb.Table(columns=["name", "ms"], data=[list(bar) for bar in chart.bars])
        panels[f"charts/{name}"] = wandb.plot.bar(bars, "name", "ms", title=chart.title)
    return {f"{prefix}/{name}": panel for name, panel in panels.items()}
