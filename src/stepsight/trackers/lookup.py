"""Finding the job's MLflow runs and TensorBoard folders. Nothing here waits for a server."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from stepsight.system.classes import is_a
from stepsight.system.messages import Warner, attempt_quietly, say
from stepsight.trackers.mlflow import MlflowTracker, active_run_id, import_mlflow
from stepsight.trackers.store import Store
from stepsight.trackers.tensorboard.tracker import TensorBoardTracker, folder_of


def kind_of(target: Any) -> str | None:
    """The name in `trackers` that stands for an object such as this."""
    if is_a(target, "MLFlowLogger") or (is_a(target, "Run") and hasattr(target, "info")):
        return "mlflow"
    is_writer = hasattr(target, "add_scalar") and not (hasattr(target, "log") or hasattr(target, "log_metrics"))
    return (
        "tensorboard" if is_writer or is_a(target, "TensorBoardLogger") or is_a(target, "TensorBoardCallback") else None
    )


class Stores:
    """There is one tracker for each run or folder, however many ways lead to it."""

    def __init__(self, given: Sequence[Any], prefix: str, warner: Warner, out_dir: Path, any_thread: bool) -> None:
        """`given` are the Trainer's loggers and what `trackers` names. `any_thread` is for a server's thread."""
        self._given, self._prefix, self._warner, self._any_thread = given, prefix, warner, any_thread
        self._out_dir, self._started = out_dir, time.strftime("%Y%m%d-%H%M%S")
        self.known: dict[Hashable, Store] = {}
        self._writers: dict[int, Any] = {}
        self._window_run: tuple[str, str] | None = None  # Its store's address, and its id.
        self._live_run: tuple[str, str] | None = None
        with attempt_quietly("find an MLflow run"):  # The user is warned when there is something to log.
            if "mlflow" in given:
                import_mlflow()  # Now, since an exit handler can't.
            self._live_run = self._look()

    def window_opens(self) -> None:
        """By the time its summary is ready, the run may have ended, or another begun."""
        self._window_run = self._look()

    def named(self, name: str, for_window: bool) -> list[Store]:
        """The job's own, or else a new run or folder."""
        if found := [store for each in self._given if kind_of(each) == name for store in self.of(each)]:
            return found
        if name == "tensorboard":
            return [self._own_folder()]
        run_id = os.environ.get("MLFLOW_RUN_ID") or None
        return self.active(for_window) or [self._run("own", import_mlflow().get_tracking_uri(), run_id)]

    def active(self, for_window: bool) -> list[Store]:
        """The MLflow run in which the window opened, or else the active one. One that has ended gets a last reading."""
        now = self._look()
        if for_window:
            run = self._window_run or now
        else:
            run, self._live_run = now or self._live_run, now
        return [self._run(run[1], *run)] if run else []

    def of(self, target: Any) -> list[Store]:
        if is_a(target, "MLFlowLogger"):  # Its `run_id` starts the run, where there is none yet.
            return [self._run(id(target), target._tracking_uri, target._run_id or (lambda: str(target.run_id)))]
        if kind_of(target) == "mlflow":
            return [self._run(target.info.run_id, import_mlflow().get_tracking_uri(), target.info.run_id)]
        self._look()
        writer: Any = self._writers.get(id(target)) if is_a(target, "TensorBoardCallback") else target
        writer = writer.experiment if is_a(writer, "TensorBoardLogger") else writer
        if writer is None or is_a(writer, "_DummyExperiment"):  # On a rank other than zero.
            return []
        return [self._folder(folder_of(writer), writer)]

    def _look(self) -> tuple[str, str] | None:
        """Note what is open, since the transformers Trainer closes its own before stepsight's last turn."""
        for each in self._given:
            if is_a(each, "TensorBoardCallback") and each.tb_writer is not None:
                self._writers[id(each)] = each.tb_writer
        run_id = active_run_id(self._any_thread)
        return (import_mlflow().get_tracking_uri(), run_id) if run_id else None

    def _run(self, key: Hashable, uri: str, run: str | Callable[[], str] | None) -> Store:
        runs = (each for each in self.known.values() if isinstance(each, MlflowTracker))
        if same := next((each for each in runs if run is not None and each.run_id == run), self.known.get(key)):
            return same
        return self.known.setdefault(key, MlflowTracker(uri, run, self._prefix, self._warner))

    def _folder(self, folder: str, writer: Any) -> TensorBoardTracker:
        tracker = self.known.get(folder)
        if not isinstance(tracker, TensorBoardTracker):
            tracker = self.known[folder] = TensorBoardTracker(folder, writer, self._prefix, self._warner)
        return tracker

    def _own_folder(self) -> Store:
        parent = self._out_dir / "tensorboard"
        tracker = self._folder(str(parent / f"{self._started}-pid{os.getpid()}"), None)
        tracker.on_first_file = lambda: say(f"to see the results: tensorboard --logdir {shlex.quote(str(parent))}")
        return tracker
