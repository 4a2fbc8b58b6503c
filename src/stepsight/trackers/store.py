"""What MLflow and TensorBoard share: they are written to from a thread, and can be written to after the job."""

from __future__ import annotations

import os
import shlex
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError, describe
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.retention import hold_for_upload, releasing
from stepsight.system.messages import Warner, log_failure
from stepsight.trackers.background import PATIENCE_S, Background

FINAL_PATIENCE_S = 20
KEPT = "The files are kept. To log a window later:"
_MOST_WINDOWS, _MOST_READINGS = 20, 2000  # That wait for a store.

Send = Callable[[Any], None]  # Calls a tracker's `send` or `send_live`.


def later_command(folder: Path, option: str, target: str, prefix: str) -> str:
    keys = ["--key-prefix", prefix] * (prefix != "stepsight")
    return shlex.join(["stepsight", "summarize", str(folder), option, target, *keys])


class Store(ABC):
    def __init__(self, prefix: str, warner: Warner, background: Background) -> None:
        self.prefix, self._warner, self._background = prefix, warner, background
        self._windows: deque[Path] = deque()
        self._readings: deque[Reading] = deque(maxlen=_MOST_READINGS)
        self._sending: list[Reading] = []  # Where that fails, they go again with the next reading.
        self._live_is_due = False
        self._pid = os.getpid()

    @abstractmethod
    def send(self, summary: Summary, files: list[Path]) -> None:
        """It may block, and raise."""

    @abstractmethod
    def send_live(self, readings: list[Reading]) -> None:
        """It may block, and raise."""

    @abstractmethod
    def later(self, folder: Path) -> str:
        """The command that logs a window."""

    @abstractmethod
    def address(self) -> dict[str, Any] | None:
        """What another process needs to log here, if one can."""

    def describe(self, error: Exception) -> str:
        return describe(error)

    def log(self, summary: Summary, files: list[Path]) -> None:
        if len(self._windows) >= _MOST_WINDOWS:
            self._warn("it is not answering", files[0].parent)
            return
        self._windows.append(files[0].parent)
        send = partial(self._send_next, summary, files, hold_for_upload(files))
        self._background.start(send, self._warner, f"log a window to {self}")
        self._background.wait(PATIENCE_S)

    def log_or_warn(self, summary: Summary, files: list[Path]) -> None:
        try:
            self.send(summary, files)
        except Exception as error:
            self._failed(error, files[0].parent)

    def log_live(self, reading: Reading) -> None:
        """Readings that come while the store is busy go together."""
        self._readings.append(reading)
        if not self._live_is_due:
            self._live_is_due = True
            self._background.start(self._send_readings, self._warner, f"log live counters to {self}")

    def settle(self) -> None:
        if os.getpid() != self._pid or self._background.wait(FINAL_PATIENCE_S):
            return
        if self._readings or self._sending:
            self._warn("it is not answering", None)
        for window in self._windows.copy():
            self._warn("it is not answering", window)

    def _send_next(self, summary: Summary, files: list[Path], hold: Path | None) -> None:
        with releasing(hold):
            self.log_or_warn(summary, files)
        self._windows.popleft()

    def _send_readings(self) -> None:
        self._live_is_due = False
        fresh = [self._readings.popleft() for _ in range(len(self._readings))]
        self._sending = (self._sending + fresh)[-_MOST_READINGS:]
        try:
            if self._sending:
                self.send_live(self._sending)
            self._sending = []
        except Exception as error:
            self._failed(error, None)

    def log_traceback(self, action: str, error: Exception) -> None:
        """The error's own text can hold a password, so its description takes that text's place."""
        log_failure(action, StepsightError(self.describe(error)).with_traceback(error.__traceback__))

    def _failed(self, error: Exception, window: Path | None) -> None:
        self._warn(self.describe(error), window)
        self.log_traceback(f"log to {self}", error)

    def _warn(self, cause: str, window: Path | None) -> None:
        cause = cause.rstrip(". ")
        if window is None:
            text = f"could not log live counters to {self} ({cause}). `stepsight summarize` logs live-*.csv later."
        else:
            text = f"could not log a window to {self} ({cause}). {KEPT} {self.later(window)}"
        self._warner.warn(text, kind=f"{self}, {'live' if window is None else 'window'}")
