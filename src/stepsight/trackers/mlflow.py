"""MLflow: metrics, tags, tables, and a folder of artifacts for each window.

Only `MlflowClient` is used. The module's own functions would change the active run, or the run's state.
"""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from stepsight.errors import SettingsError, StepsightError, describe
from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.formats import clip
from stepsight.summary.run import Run
from stepsight.system.classes import is_a
from stepsight.system.messages import attempt_quietly, say
from stepsight.trackers.base import Address, BaseTracker, Context, Finder, Send, require
from stepsight.trackers.call_queue import CallQueue
from stepsight.trackers.run import run_scalars, run_tables
from stepsight.trackers.scalars import axis_step, chart_scalars, finding_figures, scalars, words
from stepsight.trackers.tables import Table, tables

NEW_RUN = "new"  # In place of an id, on the command line.
_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG, _MAX_CAUSE = 5000, 300
# MLflow's own defaults try for a quarter of an hour.
_SHORT_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


def import_mlflow() -> Any:
    return require("mlflow", "logging to MLflow")


def local_path(uri: str) -> Path | None:
    """The file or folder that holds a store, or None for a server."""
    if found := re.fullmatch(r"sqlite:///([^?]+)|file:(?://)?([^?%]+)|((?!databricks)[^:]+)", uri):
        return Path(found[found.lastindex or 0])
    return None


@cache
def _queue_for(uri: str, pid: int) -> CallQueue:
    return CallQueue(keep_thread=True)


class MlflowFinder(Finder["MlflowTracker"]):
    """Finds the run of an `MLFlowLogger`, or else the active one. A run is kept as its store's URI and its id."""

    def __init__(self, tracker_class: type[MlflowTracker], context: Context) -> None:
        super().__init__(tracker_class, context)
        self._window_run: tuple[str, str] | None = None  # The one in which the latest window opened.
        self._live_run: tuple[str, str] | None = None  # The one that was active at the latest reading.
        with attempt_quietly("find an MLflow run"):  # The user is warned when there is something to log.
            if "mlflow" in context.given:
                import_mlflow()  # Now, since an exit handler can't.
            self._live_run = self._active_run()

    def recognizes(self, target: Any) -> bool:
        return is_a(target, "MLFlowLogger") or (is_a(target, "Run") and hasattr(target, "info"))

    def for_object(self, target: Any) -> list[MlflowTracker]:
        if is_a(target, "MLFlowLogger"):  # Its `run_id` starts the run, where there is none yet.
            return [self._tracker(id(target), target._tracking_uri, target._run_id or (lambda: str(target.run_id)))]
        return [self._tracker(target.info.run_id, import_mlflow().get_tracking_uri(), target.info.run_id)]

    def active(self, for_window: bool) -> list[MlflowTracker]:
        """A window goes to the run in which it opened. A run that has ended gets one last reading."""
        now = self._active_run()
        if for_window:
            run = self._window_run or now
        else:
            run, self._live_run = now or self._live_run, now
        if run is None:
            return []
        uri, run_id = run
        return [self._tracker(run_id, uri, run_id)]

    def own(self) -> MlflowTracker:
        return self._tracker("own", import_mlflow().get_tracking_uri(), os.environ.get("MLFLOW_RUN_ID") or None)

    def window_opens(self) -> None:
        self._window_run = self._active_run()

    def _active_run(self) -> tuple[str, str] | None:
        """MLflow keeps an active run for each thread. Under `@profiled`, any thread's will do."""
        fluent: Any = sys.modules.get("mlflow.tracking.fluent")
        run = None
        with suppress(AttributeError):  # Not imported, or so old that all threads share one run.
            run = fluent.active_run()
            if run is None and self.context.profiles_calls:
                run = fluent._get_latest_active_run()
        return None if run is None else (import_mlflow().get_tracking_uri(), str(run.info.run_id))

    def _tracker(self, key: Hashable, uri: str, run: str | Callable[[], str] | None) -> MlflowTracker:
        for tracker in self.trackers.values():
            if run is not None and tracker.run_id == run:
                return tracker
        if key not in self.trackers:
            self.trackers[key] = MlflowTracker(self.context, uri, run)
        return self.trackers[key]


class MlflowTracker(BaseTracker):
    """Logs to one MLflow run. All of a store's trackers send from one thread."""

    finder_class = MlflowFinder

    def __init__(self, context: Context, uri: str, run: str | Callable[[], str] | None) -> None:
        """`run` is an id, a call that may block to give one, or None to start a run."""
        if (path := local_path(uri)) and not path.is_absolute():  # The job may change its folder.
            uri = f"sqlite:///{path.absolute()}" if uri.startswith("sqlite:") else path.absolute().as_uri()
        if context.job_has_ended:
            for name, value in _SHORT_RETRIES.items():
                os.environ.setdefault(name, value)
        super().__init__(context, _queue_for(uri, os.getpid()))
        self._uri, self._run, self._is_own = uri, run, run is None
        self._holds_secret = bool(re.search("[@?]", uri)) and path is None

    def __str__(self) -> str:
        return "MLflow"

    @cached_property
    def client(self) -> Any:
        return import_mlflow().MlflowClient(self._uri)

    @property
    def run_id(self) -> str | None:
        """None until it is known."""
        return self._run if isinstance(self._run, str) else None

    def send(self, summary: Summary, files: list[Path]) -> None:
        from mlflow.entities import RunTag

        run_id, prefix = self._open(), self.context.prefix
        earlier = self.client.get_run(run_id).data
        figures = scalars(summary, prefix) | chart_scalars(summary, prefix)
        figures = self._outdated(summary, earlier.metrics) | figures
        texts = words(summary, prefix)
        tags = [RunTag(key, clip(text or "", _MAX_TAG)) for key, text in texts.items() if text or key in earlier.tags]
        self.client.log_batch(run_id, metrics=_metrics(figures, axis_step(summary), time.time()), tags=tags)
        window = files[0].parent.name
        for file in files:
            self.client.log_artifact(run_id, str(file), f"{prefix}/{window}")
        had_findings = f'"{prefix}/findings.json"' in earlier.tags.get(_TABLES_TAG, "")
        self._send_tables(run_id, tables(summary, had_findings=had_findings), window)
        if self._is_own:
            self._finish(run_id)

    def send_live(self, readings: list[Reading]) -> None:
        run_id, metrics = self._open(), []
        for reading in readings:
            metrics += _metrics(reading.scalars(self.context.prefix), reading.global_step, reading.ended_at)
        self.client.log_batch(run_id, metrics=metrics)

    def send_run(self, run: Run) -> None:
        run_id = self._open()
        figures = run_scalars(run, self.context.prefix)
        self.client.log_batch(run_id, metrics=_metrics(figures, run.global_step, time.time()))
        self._send_tables(run_id, run_tables(run))

    def send_alert(self, alert: Alert, step: int) -> None:
        self.client.set_tag(
            self._open(), f"{self.context.prefix}/alert", clip(f"{alert.title}. {alert.text}", _MAX_TAG)
        )

    def retry_command(self, window: Path) -> str:
        uri = "..." if self._holds_secret else shlex.quote(self._uri)
        return f"MLFLOW_TRACKING_URI={uri} {self.summarize_command(window, '--mlflow', self.run_id or NEW_RUN)}"

    def hand_over(self, folder: Path) -> Address | None:
        def find_run() -> None:
            try:
                self._open()
            except Exception as error:  # Logging the window tries again, and warns.
                self.log_traceback("start an MLflow run", error)

        if self.run_id is None:
            self.queue.submit(find_run, self.context.warner, "start an MLflow run")
            self.queue.wait(self.final_wait_s)
        return {"uri": self._uri, "run": self.run_id} if self.run_id else None

    def describe(self, error: Exception) -> str:
        """Errors quote the address, whole or in pieces. So where that holds a secret, only their kind is told."""
        if self._holds_secret and not isinstance(error, StepsightError):
            return f"{type(error).__name__} {getattr(error, 'error_code', '')}".strip()
        return clip(re.sub(r"(?<=://)\S*@|\?\S+", "", " ".join(describe(error).split())), _MAX_CAUSE)

    def _open(self) -> str:
        """The run's id. Getting it can ask the server."""
        if self._run is None:
            self._run = self._start_run()
        elif not isinstance(self._run, str):
            self._run = self._run()
        return self._run

    def _start_run(self) -> str:
        """It is marked as finished from the start: a server is ended by signals, and would leave it running."""
        experiment = import_mlflow().tracking.fluent._get_experiment_id()
        name = f"stepsight-{time.strftime('%Y%m%d-%H%M%S')}-pid{os.getpid()}"
        run_id = str(self.client.create_run(experiment, run_name=name).info.run_id)
        self._finish(run_id)
        say(f"the results go to a new MLflow run: {name}, with id {run_id}.")
        return run_id

    def _finish(self, run_id: str) -> None:
        """`set_terminated` would print the server's address, password and all, on the job's standard output."""
        self.client.update_run(run_id, status="FINISHED")

    def _outdated(self, summary: Summary, earlier: dict[str, float]) -> dict[str, float]:
        """A run shows each metric's last value, so a finding that is gone has to be overwritten."""
        gone = math.nan if summary.findings is None else 0.0
        unknown = {f"{self.context.prefix}/{key}": math.nan for key in finding_figures(summary)}
        gains = {key: gone for key in earlier if key.startswith(f"{self.context.prefix}/gains/")}
        return {key: value for key, value in (unknown | gains).items() if key in earlier}

    def _send_tables(self, run_id: str, made: dict[str, Table], window: str = "") -> None:
        """Under the prefix, where they replace earlier ones, and in the folder of their window, if they have one.

        `log_table` would append to a window that is logged again, and list every window in a tag of limited size,
        which the user's tables need too. So the files are written in its format, and only the latest are listed.
        """
        if not made:
            return
        with tempfile.TemporaryDirectory(prefix="stepsight-") as scratch:
            for name, table in made.items():
                for file in {Path(scratch, f"{name}.json"), Path(scratch, window, f"{name}.json")}:
                    file.parent.mkdir(exist_ok=True)
                    file.write_text(json.dumps(table._asdict()))
            self.client.log_artifacts(run_id, scratch, self.context.prefix)
        listed = json.loads(self.client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
        ours = [{"path": f"{self.context.prefix}/{name}.json", "type": "table"} for name in made]
        if new := [each for each in ours if each not in listed]:
            self.client.set_tag(run_id, _TABLES_TAG, json.dumps(listed + new))


def add_to_run(run: str, send: Send, context: Context) -> str:
    """For `stepsight summarize --mlflow`. Returns a sentence on where the results went.

    `run` is an id, the run's address from the browser, or "new".
    """
    found = re.fullmatch(r"(?:(https?://[^#]+?)/?#/.*?runs/)?([\w-]+)(?(1)(?:[/?].*)?)", run.strip())
    if found is None:
        raise SettingsError("--mlflow must be a run's id, its address from the browser, or `new`.")
    uri, run_id = found[1] or import_mlflow().get_tracking_uri(), found[2]
    is_new = run_id == NEW_RUN
    if not is_new and (path := local_path(uri)) and not path.exists():  # MLflow would make an empty one.
        raise StepsightError(f"{path}: there is no MLflow store. Set MLFLOW_TRACKING_URI to that of run {run_id}.")
    tracker = MlflowTracker(context, uri, None if is_new else run_id)
    try:
        send(tracker)
    except Exception as error:
        cause = tracker.describe(error).rstrip(".")
        raise StepsightError(f"MLflow run {run_id}: {cause}. Check the id and MLFLOW_TRACKING_URI.") from None
    return f"added the results to MLflow run {tracker.run_id}."


def _metrics(figures: dict[str, float], step: int | None, at: float) -> list[Any]:
    from mlflow.entities import Metric

    return [Metric(key, float(value), int(at * 1000), step or 0) for key, value in figures.items()]
