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
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError, describe
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.formats import clip
from stepsight.system.messages import Warner, say
from stepsight.trackers.background import Background
from stepsight.trackers.scalars import axis_step, chart_scalars, finding_figures, scalars, words
from stepsight.trackers.store import FINAL_PATIENCE_S, Store, later_command
from stepsight.trackers.tables import tables

NEW_RUN = "new"  # In place of an id, on the command line.
_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG, _MAX_CAUSE = 5000, 300


def import_mlflow() -> Any:
    try:
        import mlflow
    except ImportError:
        raise StepsightError("logging to MLflow needs the mlflow package: pip install mlflow") from None
    return mlflow


def active_run_id(any_thread: bool) -> str | None:
    """MLflow keeps an active run for each thread."""
    fluent: Any = sys.modules.get("mlflow.tracking.fluent")
    run = None
    with suppress(AttributeError):  # Not imported, or so old that all threads share one run.
        run = fluent.active_run() or (fluent._get_latest_active_run() if any_thread else None)
    return run and str(run.info.run_id)


def local_path(uri: str) -> Path | None:
    """Of a store that is a file or a folder."""
    if found := re.fullmatch(r"sqlite:///([^?]+)|file:(?://)?([^?%]+)|((?!databricks)[^:]+)", uri):
        return Path(found[found.lastindex or 0])
    return None


@cache
def _thread_for(uri: str, pid: int) -> Background:
    return Background(lasting=True)


class MlflowTracker(Store):
    def __init__(self, uri: str, run: str | Callable[[], str] | None, prefix: str, warner: Warner) -> None:
        """`run` is an id, a call that may block to give one, or None to start a run."""
        if (path := local_path(uri)) and not path.is_absolute():  # The job may change its folder.
            uri = f"sqlite:///{path.absolute()}" if uri.startswith("sqlite:") else path.absolute().as_uri()
        super().__init__(prefix, warner, _thread_for(uri, os.getpid()))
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

        run_id, prefix = self._open(), self.prefix
        earlier = self.client.get_run(run_id).data
        figures = scalars(summary, prefix) | chart_scalars(summary, prefix)
        figures = self._outdated(summary, earlier.metrics) | figures
        said = words(summary, prefix)
        tags = [RunTag(key, clip(text or "", _MAX_TAG)) for key, text in said.items() if text or key in earlier.tags]
        self.client.log_batch(run_id, metrics=_metrics(figures, axis_step(summary), time.time()), tags=tags)
        window = files[0].parent.name
        for file in files:
            self.client.log_artifact(run_id, str(file), f"{prefix}/{window}")
        self._send_tables(run_id, summary, window)
        if self._is_own:
            self._finish(run_id)

    def send_live(self, readings: list[Reading]) -> None:
        batches = (_metrics(each.scalars(self.prefix), each.global_step, each.ended_at) for each in readings)
        self.client.log_batch(self._open(), metrics=[metric for batch in batches for metric in batch])

    def later(self, folder: Path) -> str:
        uri = "..." if self._holds_secret else shlex.quote(self._uri)
        return f"MLFLOW_TRACKING_URI={uri} {later_command(folder, '--mlflow', self.run_id or NEW_RUN, self.prefix)}"

    def address(self) -> dict[str, Any] | None:
        def find_run() -> None:
            try:
                self._open()
            except Exception as error:  # Logging the window tries again, and warns.
                self.log_traceback("start an MLflow run", error)

        if self.run_id is None:
            self._background.start(find_run, self._warner, "start an MLflow run")
            self._background.wait(FINAL_PATIENCE_S)
        return {"uri": self._uri, "run": self.run_id} if self.run_id else None

    def describe(self, error: Exception) -> str:
        """Errors quote the address, whole or in pieces. So where that holds a secret, only their kind is told."""
        if self._holds_secret and not isinstance(error, StepsightError):
            return f"{type(error).__name__} {getattr(error, 'error_code', '')}".strip()
        return clip(re.sub(r"(?<=://)\S*@|\?\S+", "", " ".join(describe(error).split())), _MAX_CAUSE)

    def _open(self) -> str:
        if not isinstance(self._run, str):
            self._run = (self._run or self._start_run)()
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
        unknown = {f"{self.prefix}/{key}": math.nan for key in finding_figures(summary)}
        gains = {key: gone for key in earlier if key.startswith(f"{self.prefix}/gains/")}
        return {key: value for key, value in (unknown | gains).items() if key in earlier}

    def _send_tables(self, run_id: str, summary: Summary, window: str) -> None:
        """In the window's folder, and the latest above it.

        `log_table` would append to a window that is logged again, and list every window in a tag of limited size,
        which the user's tables need too. So the files are written in its format, and only the latest are listed.
        """
        made = tables(summary)
        with tempfile.TemporaryDirectory(prefix="stepsight-") as scratch:
            Path(scratch, window).mkdir()
            for name, table in made.items():
                for folder in (Path(scratch), Path(scratch, window)):
                    (folder / f"{name}.json").write_text(json.dumps(table._asdict()))
            self.client.log_artifacts(run_id, scratch, self.prefix)
        listed = json.loads(self.client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
        ours = [{"path": f"{self.prefix}/{name}.json", "type": "table"} for name in made]
        if new := [each for each in ours if each not in listed]:
            self.client.set_tag(run_id, _TABLES_TAG, json.dumps(listed + new))


def _metrics(figures: dict[str, float], step: int | None, at: float) -> list[Any]:
    from mlflow.entities import Metric

    return [Metric(key, float(value), int(at * 1000), step or 0) for key, value in figures.items()]
