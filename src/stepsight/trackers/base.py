"""What every tracker is built on. docs/how-it-works.md shows how to add one.

A tracker logs to one run or folder. Its `Finder` says which of those the job has, and its `Receiver` logs to them from
the launcher. Most trackers can keep the default of both.
"""

from __future__ import annotations

import os
import shlex
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from stepsight.errors import StepsightError, describe
from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.retention import hold_for_upload, releasing
from stepsight.summary.run import Run
from stepsight.system.messages import Warner, log_failure
from stepsight.trackers.call_queue import CallQueue
from stepsight.trackers.owners import unpack

WINDOW_WAIT_S = 2
_MAX_QUEUED_WINDOWS, _MAX_QUEUED_READINGS = 20, 2000
_UNSENT_READINGS_TO_WARN = 12  # Until then, a window's warning may come, which says more.
_NO_ANSWER = "it is not answering"

Address = dict[str, Any]  # Which run or folder a tracker logs to, as JSON.
Send = Callable[[Any], None]  # Calls a tracker's `send`, `send_live` or `send_run`.
T = TypeVar("T", bound="BaseTracker")


@dataclass(frozen=True)
class Context:
    """What a tracker may know about the job.

    Attributes:
        prefix: What every key starts with.
        warner: Gives each warning once.
        out_dir: Where the job's windows are saved.
        loggers: The Trainer's loggers.
        owned: Gives the trackers of a loop's Accelerator or Fabric.
        named: The option `trackers`, or None where it was not given.
        profiles_calls: Whether the front end is `@profiled`, which logs from a thread of its own.
        job_has_ended: Whether this is the launcher or `stepsight summarize`, with the user waiting for it.
        in_server: Says whether the profiled calls come from an event loop or a worker thread.
    """

    prefix: str = "stepsight"
    warner: Warner = field(default_factory=Warner)
    out_dir: Path = field(default_factory=Path)
    loggers: Sequence[Any] = ()
    owned: Callable[[], list[Any]] = list
    named: Sequence[Any] | None = None
    profiles_calls: bool = False
    job_has_ended: bool = False
    in_server: Callable[[], bool] = lambda: False

    @property
    def given(self) -> list[Any]:
        return unpack([*self.loggers, *self.owned(), *(self.named or ())])


class Finder(Generic[T]):
    """Finds one kind of tracker's runs in a job, without waiting for a server.

    The default finds none of the job's own, and makes one tracker when `trackers` holds the kind's name.
    """

    has_helper = False  # Whether a server with no active run gets one from a helper process, in place of `own`.

    def __init__(self, tracker_class: type[T], context: Context) -> None:
        self.tracker_class, self.context = tracker_class, context
        self.trackers: dict[Hashable, T] = {}  # One for each run, however many ways lead to it.

    def recognizes(self, target: Any) -> bool:
        """Whether a logger, or an object in `trackers`, is of this kind."""
        return False

    def for_object(self, target: Any) -> list[T]:
        """The tracker of an object that `recognizes` accepts, if this process may log to it."""
        return []

    def active(self, for_window: bool) -> list[T]:
        """The tracker of the library's active run, for a window or else for live readings."""
        return []

    def for_name(self, for_window: bool) -> list[T]:
        """What the kind's name in `trackers` stands for."""
        given = [tracker for each in self.context.given if self.recognizes(each) for tracker in self.for_object(each)]
        return given or self.active(for_window) or [self.own()]

    def own(self) -> T:
        """The tracker of a run that stepsight starts, because the job has none."""
        if "own" not in self.trackers:
            self.trackers["own"] = self.tracker_class(self.context)
        return self.trackers["own"]

    def window_opens(self) -> None:
        """A chance to note which run is open. It may have ended by the time the window's summary is ready."""


class Receiver:
    """Logs to one kind of tracker from the launcher, at the addresses that the job has handed over. It only warns."""

    def __init__(self, tracker_class: Any, warner: Warner) -> None:
        self.tracker_class, self.warner = tracker_class, warner

    def before_job(self) -> None:
        """Called only if the job runs in the launcher's Python environment."""

    def send(self, context: Context, address: Address, summary: Summary, files: list[Path]) -> None:
        self.tracker_class(context, **address).send_or_warn(summary, files)

    def after_job(self, exit_code: int) -> None:
        """Called last, and maybe twice."""


class BaseTracker:
    """Logs to one run or folder. A subclass writes `send`, `send_live` and `send_run`.

    Those run one at a time on a background thread, so they may block and raise: a failure gives one warning. The
    job's thread calls the other methods between steps, or under `@profiled` stepsight's own thread does.
    """

    finder_class: ClassVar[type[Finder[Any]]] = Finder
    receiver_class: ClassVar[type[Receiver]] = Receiver
    final_wait_s: float = 20

    def __init__(self, context: Context, queue: CallQueue | None = None) -> None:
        """Trackers that must not send at the same time share a `queue`."""
        self.context, self.queue = context, queue or CallQueue()
        self._windows: deque[Path] = deque()  # The folders of those that are queued or being sent.
        self._readings: deque[Reading] = deque(maxlen=_MAX_QUEUED_READINGS)
        self._sending: list[Reading] = []  # If that fails, they go again with the next reading.
        self._readings_are_queued = False
        self._run_is_unsent = self._has_warned = False
        self._cause = _NO_ANSWER  # Of the latest failure to send readings or a run.
        self._pid = os.getpid()

    def __str__(self) -> str:
        """Its name in warnings."""
        return type(self).__name__

    def send(self, summary: Summary, files: list[Path]) -> None:
        """`files` are summary.json, report.html and, with `upload_raw`, the capture. They stay until it returns."""
        raise NotImplementedError

    def send_live(self, readings: list[Reading]) -> None:
        """By default they are dropped. If it raises, it gets the same readings again with the next one."""

    def send_run(self, run: Run) -> None:
        """The account of a whole run, at its end. By default it is dropped."""

    def send_alert(self, alert: Alert, step: int) -> None:
        """The run has stalled or turned slow, at `step` on the tracker's axis. By default it is dropped."""

    def retry_command(self, window: Path) -> str | None:
        """The command that logs a window's folder here later, if there is one."""
        return None

    def describe(self, error: Exception) -> str:
        """An error as the user sees it. Override this where its text can hold a secret."""
        return describe(error)

    def before_run_finishes(self, callback: Callable[[], None]) -> None:
        """Have `callback` called before the job finishes the run, where a finished run takes no more."""

    def hand_over(self, folder: Path) -> Address | None:
        """What the launcher needs in order to log here, or None if it can't. `folder` is the launcher's own."""
        return None

    def log(self, summary: Summary, files: list[Path]) -> None:
        if len(self._windows) >= _MAX_QUEUED_WINDOWS:
            self._warn(_NO_ANSWER, files[0].parent)
            return
        self._windows.append(files[0].parent)
        send = partial(self._send_window, summary, files, hold_for_upload(files))
        self.queue.submit(send, self.context.warner, f"log a window to {self}")
        self.queue.wait(WINDOW_WAIT_S)

    def log_live(self, reading: Reading) -> None:
        """Readings that come while the thread is busy are sent together."""
        self._readings.append(reading)
        if not self._readings_are_queued:
            self._readings_are_queued = True
            self.queue.submit(self._send_readings, self.context.warner, f"log live counters to {self}")

    def log_run(self, run: Run) -> None:
        self._run_is_unsent = True
        self.queue.submit(partial(self._send_run, run), self.context.warner, f"log the whole run to {self}")

    def log_alert(self, alert: Alert, step: int) -> None:
        """Any thread may call this."""
        self.queue.submit(partial(self._send_alert, alert, step), self.context.warner, f"send an alert to {self}")

    def wait(self) -> None:
        """Wait a limited time for what is still being sent, and warn of what is left."""
        if os.getpid() != self._pid:
            return
        if not self.queue.wait(self.final_wait_s):
            for window in self._windows.copy():
                self._warn(_NO_ANSWER, window)
        self._warn_of_figures()

    def flush(self) -> None:
        """Like `wait`, for when the user will log no more. A tracker that holds rows back writes them now."""
        self.wait()

    def send_or_warn(self, summary: Summary, files: list[Path]) -> None:
        try:
            self.send(summary, files)
        except Exception as error:
            self._warn(self.describe(error), files[0].parent)
            self.log_traceback(f"log to {self}", error)

    def summarize_command(self, window: Path, flag: str, target: str) -> str:
        words = ["stepsight", "summarize", str(window), flag, target]
        if self.context.prefix != "stepsight":
            words += ["--key-prefix", self.context.prefix]
        return shlex.join(words)

    def log_traceback(self, action: str, error: Exception) -> None:
        """The error's own text can hold a password, so its description takes that text's place."""
        log_failure(action, StepsightError(self.describe(error)).with_traceback(error.__traceback__))

    def _send_window(self, summary: Summary, files: list[Path], hold: Path | None) -> None:
        with releasing(hold):
            self.send_or_warn(summary, files)
        self._windows.popleft()

    def _send_readings(self) -> None:
        self._readings_are_queued = False
        fresh = [self._readings.popleft() for _ in range(len(self._readings))]
        self._sending = (self._sending + fresh)[-_MAX_QUEUED_READINGS:]
        try:
            if self._sending:
                self.send_live(self._sending)
            self._sending = []
        except Exception as error:
            self._note_failure(error)
            if len(self._sending) >= _UNSENT_READINGS_TO_WARN:
                self._warn_of_figures()

    def _send_run(self, run: Run) -> None:
        try:
            self.send_run(run)
            self._run_is_unsent = False
        except Exception as error:
            self._note_failure(error)

    def _send_alert(self, alert: Alert, step: int) -> None:
        try:
            self.send_alert(alert, step)
        except Exception as error:
            self.log_traceback(f"send an alert to {self}", error)
            self.context.warner.warn(f"could not send an alert to {self} ({self.describe(error)}).", f"{self}, alert")

    def _note_failure(self, error: Exception) -> None:
        self._cause = self.describe(error)
        self.log_traceback(f"log to {self}", error)

    def _warn_of_figures(self) -> None:
        """If readings or a run are unsent, and the user has not yet heard that this tracker fails."""
        lacks_readings = bool(self._readings or self._sending)
        if (lacks_readings or self._run_is_unsent) and not self._has_warned:
            what = "live counters" if lacks_readings else "the whole run"
            self._say(what, self._cause, "`stepsight summarize` logs live-*.csv and run-*.json later.")

    def _warn(self, cause: str, window: Path) -> None:
        remedy = "The files are kept."
        if command := self.retry_command(window):
            remedy += f" To log a window later: {command}"
        self._say("a window", cause, remedy)

    def _say(self, what: str, cause: str, remedy: str) -> None:
        self._has_warned = True
        self.context.warner.warn(f"could not log {what} to {self} ({cause.rstrip('. ')}). {remedy}", f"{self}, {what}")


def require(package: str, purpose: str) -> Any:
    """Import a tracker's library, or say how to install it."""
    try:
        return import_module(package)
    except ImportError:
        raise StepsightError(f"{purpose} needs the {package} package: pip install {package}") from None
