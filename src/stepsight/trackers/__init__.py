"""Logging windows, live readings and whole runs to trackers. A job uses `Trackers`, and the launcher `Handover`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from stepsight.config.launch import Launch
from stepsight.config.trackers import BUILT_IN_TRACKERS
from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.run import Run
from stepsight.system.classes import is_a
from stepsight.system.messages import Warner
from stepsight.trackers.accelerate import AccelerateTracker
from stepsight.trackers.base import BaseTracker, Context
from stepsight.trackers.owners import Owners, unpack
from stepsight.trackers.plain import LoggerTracker, ObjectTracker

TRACKER_CLASSES: dict[str, type[BaseTracker]] = {name: resolve_name(path) for name, path in BUILT_IN_TRACKERS.items()}
_HANDOVER_FILE = "trackers.json"  # In the launcher's private folder.


class Tracker(Protocol):
    """The least that an object in `trackers` needs."""

    def log(self, summary: Summary, files: list[Path]) -> None:
        """Called in the job's process, between steps. `files` are those of the window that may be uploaded."""


class Trackers:
    """All of one job's trackers: those that the user named, or else those that the job uses.

    It belongs to the thread that runs the windows. `wait` and `flush` may also come from one that ends the job, and
    `log_alert` from any.

    Attributes:
        in_server: Set by the caller while the profiled calls come from an event loop or a worker thread.
        has_live: Whether any tracker has been given a live reading, an alert, or the account of a run.
    """

    def __init__(
        self,
        named: Sequence[Any] | None,
        *,
        loggers: Sequence[Any],
        prefix: str,
        out_dir: Path,
        launch: Launch,
        warner: Warner,
        profiles_calls: bool,
    ) -> None:
        """`profiles_calls` is for `@profiled`, which starts a run of its own when `wants_own_run` asks."""
        self.in_server = self.has_live = False
        self._launch, self._warner = launch, warner
        self._owners = Owners(warner)
        self._context = Context(
            prefix=prefix,
            warner=warner,
            out_dir=out_dir,
            loggers=loggers,
            owned=self._owners.trackers,
            named=named,
            profiles_calls=profiles_calls,
            in_server=lambda: self.in_server,
        )
        self._finders = {name: kind.finder_class(kind, self._context) for name, kind in TRACKER_CLASSES.items()}
        self._plain: dict[int, BaseTracker] = {}  # For the objects that no finder recognizes.
        self._handed_over: list[BaseTracker] = []
        self._with_live: list[BaseTracker] = []  # Those that got this run's latest readings.
        self._for_alerts: list[BaseTracker] = []  # Found ahead of time, since a job that hangs can't look for them.

    def find(self, for_window: bool = True) -> list[BaseTracker]:
        """Each search starts anew, since runs come and go. Without `for_window` it is for live readings."""
        found = []
        for wanted in self._wanted():
            with self._warner.attempt("find a tracker"):
                found += self._find_one(wanted, for_window)
        return list(dict.fromkeys(found))

    def for_logging(self) -> list[Tracker]:
        """The trackers that this process logs a window to. The launcher logs to those that were handed over."""
        return [tracker for tracker in self.find() if tracker not in self._handed_over]

    def wants_own_run(self) -> bool:
        """Whether the user named a tracker whose run a helper process has to start."""
        named = [finder for name, finder in self._finders.items() if name in (self._context.named or ())]
        return any(finder.has_helper and not finder.active(for_window=True) for finder in named)

    def log_live(self, readings: list[Reading], before_finish: Callable[[], None]) -> None:
        """Returns at once. `before_finish` is as for `before_run_finishes`."""
        if not readings:
            return
        self._with_live = self._for_alerts = self.find(for_window=False)
        for tracker in self._with_live:
            self.has_live = True
            tracker.before_run_finishes(before_finish)
            with self._warner.attempt(f"log live counters to {tracker}"):
                for reading in readings:
                    tracker.log_live(reading)

    def find_owners(self) -> None:
        """Call as a loop with no Trainer begins: its Accelerator or Fabric may hold trackers."""
        named = self._context.named
        if named is None or any(isinstance(each, str) for each in named):
            with self._warner.attempt("find a tracker"):
                self._owners.search()

    def expect_run(self, before_finish: Callable[[], None]) -> None:
        """Call as a loop begins. If the job finishes a tracker's run first, `before_finish` can still `log_run`."""
        self.find_for_alerts()
        for tracker in self._for_alerts:
            with self._warner.attempt("find a tracker"):
                tracker.before_run_finishes(before_finish)

    def find_for_alerts(self) -> None:
        """Note where `log_alert` will send. Each delivery of live readings does so too."""
        found: list[BaseTracker] = []
        for wanted in self._wanted():
            with self._warner.attempt("find a tracker"):
                # The job may yet start its W&B run, so it is too early to warn that it has none.
                is_wandb = isinstance(wanted, str) and wanted == "wandb"
                found += self._finders[wanted].active(False) if is_wandb else self._find_one(wanted, False)
        self._for_alerts = list(dict.fromkeys(found))

    def log_alert(self, alert: Alert, step: int) -> None:
        """Returns at once. `step` is on the tracker's axis."""
        for tracker in self._for_alerts:
            self.has_live = True
            tracker.log_alert(alert, step)

    def log_run(self, run: Run) -> None:
        """Returns at once. It also goes where the last readings went, which can be a run that has just ended."""
        with_live, self._with_live = self._with_live, []
        for tracker in dict.fromkeys(with_live + self.find(for_window=False)):
            self.has_live = True
            with self._warner.attempt(f"log the whole run to {tracker}"):
                tracker.log_run(run)

    def before_run_finishes(self, callback: Callable[[], None]) -> None:
        """Call as a window opens. If the job finishes a run first, `callback` can still deliver the window to it."""
        for finder in self._finders.values():
            with self._warner.attempt("find a tracker"):
                finder.window_opens()
        for tracker in self.find():
            tracker.before_run_finishes(callback)

    def hand_over(self, upload_raw: bool) -> None:
        """If the launcher completes the summary, tell it where to log that."""
        launch = self._launch
        if not launch.folder or not launch.launcher_reports or launch.repeat:
            return
        folder, addresses = Path(launch.folder), {}
        for tracker in self.find():
            with self._warner.attempt(f"hand {tracker} to the launcher"):
                if (address := tracker.hand_over(folder)) is not None:
                    addresses[tracker] = (type(tracker).__name__, address)
        with self._warner.attempt("hand the trackers to the launcher"):
            message = {"addresses": list(addresses.values()), "prefix": self._context.prefix, "upload_raw": upload_raw}
            (folder / _HANDOVER_FILE).write_text(json.dumps(message))
            self._handed_over = list(addresses)

    def wait(self) -> None:
        """Wait a limited time for what is still being sent."""
        for tracker in self._found_so_far():
            tracker.wait()

    def flush(self) -> None:
        """Wait likewise, and write what has been held back. For when the user will log no more."""
        for tracker in self._found_so_far():
            tracker.flush()

    def _wanted(self) -> Sequence[Any]:
        named = self._context.named
        return [*self._context.given, *self._finders] if named is None else unpack(named)

    def _find_one(self, wanted: Any, for_window: bool) -> list[BaseTracker]:
        if isinstance(wanted, str):
            finder = self._finders[wanted]
            return finder.active(for_window) if self._context.named is None else finder.for_name(for_window)
        for finder in self._finders.values():
            if finder.recognizes(wanted):
                return finder.for_object(wanted)
        kind = LoggerTracker if hasattr(wanted, "log_metrics") else ObjectTracker
        if is_a(wanted, "GeneralTracker"):
            kind = AccelerateTracker
        return [self._plain.setdefault(id(wanted), kind(self._context, wanted))]

    def _found_so_far(self) -> list[BaseTracker]:
        return [tracker for finder in self._finders.values() for tracker in list(finder.trackers.values())]


class Handover:
    """Logs from the launcher, when the summary is only complete after the job has ended, as under `--deep`.

    It reads what `Trackers.hand_over` wrote in the job. Call `serve` before the job, `log` after it, and then `close`.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / _HANDOVER_FILE
        self._warner = Warner(job_goes_on=False)
        self._receivers = {kind.__name__: kind.receiver_class(kind, self._warner) for kind in TRACKER_CLASSES.values()}

    def serve(self) -> None:
        """Call only if the job runs in this Python environment, since the libraries' versions must match."""
        for receiver in self._receivers.values():
            receiver.before_job()

    def log(self, summary: Summary, files: list[Path], raw: list[Path]) -> None:
        """The `raw` captures go too if the job asked for that."""
        if not self._file.exists():
            return
        handed = json.loads(self._file.read_text())
        if handed["upload_raw"]:
            files = files + raw
        context = Context(prefix=handed["prefix"], warner=self._warner, job_has_ended=True)
        for name, address in handed["addresses"]:
            self._receivers[name].send(context, address, summary, files)

    def close(self, exit_code: int) -> None:
        for receiver in self._receivers.values():
            receiver.after_job(exit_code)
