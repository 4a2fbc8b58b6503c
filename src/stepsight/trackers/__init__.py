"""Where summaries are logged. A tracker is any object with the method of `Tracker`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from stepsight.config.launch import Launch
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.system.classes import is_a
from stepsight.system.messages import Warner
from stepsight.trackers.afterwards import leave_stores
from stepsight.trackers.logger import LoggerTracker
from stepsight.trackers.lookup import Stores, kind_of
from stepsight.trackers.store import Store
from stepsight.trackers.wandb.handover import leave_runs
from stepsight.trackers.wandb.rows import Rows
from stepsight.trackers.wandb.tracker import WandbTracker


class Tracker(Protocol):
    def log(self, summary: Summary, files: list[Path]) -> None:
        """Called in the job's process, between steps. `files` are those of the window that may be uploaded."""


class Trackers:
    """Those that the user named, or else those that the job uses. They are looked up anew, as runs come and go."""

    def __init__(
        self,
        named: Sequence[Any] | None,
        *,
        loggers: Sequence[Any],
        prefix: str,
        out_dir: Path,
        launch: Launch,
        warner: Warner,
        starts_run: bool,
    ) -> None:
        """`starts_run` says that the caller is a server's thread, which starts a W&B run where one is wanted."""
        self._named, self._loggers, self._prefix, self._warner = named, loggers, prefix, warner
        self._starts_run = starts_run
        self._launch = launch
        self._stores = Stores([*loggers, *(named or ())], prefix, warner, out_dir, any_thread=starts_run)
        self._handed_over: list[Store] = []
        self.in_server = False  # A server may never log a row for a window's to ride with.
        self.has_live = False

    def wants_own_run(self) -> bool:
        return "wandb" in (self._named or ()) and self._active_run() is None

    def find(self, for_window: bool = True) -> list[Tracker]:
        found: dict[int, Tracker] = {}
        for wanted in [*self._loggers, "wandb", "mlflow"] if self._named is None else self._named:
            with self._warner.attempt("find a tracker"):
                for target in self._targets(wanted, for_window):
                    found.setdefault(id(target), self._adapt(target))
        return list(found.values())

    def for_logging(self) -> list[Tracker]:
        """Where the launcher completes the summary, it is the one to log to those that it can reach."""
        if not self._launch.launcher_reports:
            return self.find()
        return [each for each in self.find() if not (isinstance(each, WandbTracker) or each in self._handed_over)]

    def log_live(self, readings: list[Reading], before_finish: Callable[[], None]) -> None:
        """To the trackers that have a method of this name. It must return at once."""
        for tracker in self.find(for_window=False) if readings else ():
            self.has_live = True
            if isinstance(tracker, WandbTracker):
                tracker.rows.before_finish.add(before_finish)
            if hasattr(tracker, "log_live"):
                with self._warner.attempt(f"log live counters to {tracker}"):
                    for reading in readings:
                        tracker.log_live(reading)

    def hand_over(self, upload_raw: bool) -> None:
        launch = self._launch
        if launch.folder and launch.launcher_reports and not launch.repeat:
            with self._warner.attempt("hand the W&B run to the launcher"):
                runs = [tracker.run for tracker in self._wandb_trackers()]
                leave_runs(Path(launch.folder), runs, self._prefix, upload_raw)
            with self._warner.attempt("hand the trackers to the launcher"):
                stores = [tracker for tracker in self.find() if isinstance(tracker, Store)]
                self._handed_over = leave_stores(Path(launch.folder), stores, upload_raw)

    def before_run_finishes(self, callback: Callable[[], None]) -> None:
        """Called as a window opens."""
        with self._warner.attempt("find a tracker"):
            self._stores.window_opens()
        for tracker in self._wandb_trackers():
            tracker.rows.before_finish.add(callback)

    def settle(self) -> None:
        for tracker in self._wandb_trackers():
            tracker.rows.settle()
        self._settle_stores()

    def flush(self) -> None:
        for tracker in self._wandb_trackers():
            tracker.rows.flush()
        self._settle_stores()

    def _settle_stores(self) -> None:
        for store in list(self._stores.known.values()):
            store.settle()

    def _targets(self, wanted: Any, for_window: bool) -> Sequence[Any]:
        if not isinstance(wanted, str):
            if kind_of(wanted):
                return self._stores.of(wanted)
            return [wanted.experiment if _is_wandb_logger(wanted) else wanted]
        if wanted == "wandb":
            return [] if (run := self._active_run()) is None else [run]
        return self._stores.active(for_window) if self._named is None else self._stores.named(wanted, for_window)

    def _wandb_trackers(self) -> list[WandbTracker]:
        return [tracker for tracker in self.find() if isinstance(tracker, WandbTracker)]

    def _active_run(self) -> Any:
        run = next((each.experiment for each in self._loggers if _is_wandb_logger(each)), None)
        run = run or getattr(sys.modules.get("wandb"), "run", None)
        if run is None and self._named is not None and not self._starts_run:
            self._warner.warn("trackers names W&B, but no run is active. Call wandb.init() before the window.")
        return run

    def _adapt(self, target: Any) -> Tracker:
        if hasattr(target, "define_metric"):
            loggers = [*self._loggers, *(self._named or ())]
            through_logger = any(_is_wandb_logger(each) and each.experiment is target for each in loggers)
            free = through_logger or (self.in_server and Rows.of(target).has_only_ours())
            return WandbTracker(target, self._prefix, free, self._warner)
        return LoggerTracker(target, self._prefix) if hasattr(target, "log_metrics") else target


def _is_wandb_logger(logger: object) -> bool:
    return is_a(logger, "WandbLogger")
