"""Saving a window from SIGTERM, whose default action would end the job at once."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable

GRACE_S = 25


class SigtermGuard:
    """Calls `save`, then lets the signal end the job as it would have. A job's own handler is left alone."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._pid = os.getpid()
        self.busy = False  # While true, saving waits for `finish`, so that it doesn't cut into stepsight's own work.
        self.received = False
        self._deadline: threading.Timer | None = None

    @property
    def installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def install(self) -> None:
        # A container's first process is not ended by a default SIGTERM, and that must not change.
        if self._pid != 1 and _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def remove(self) -> None:
        if self._deadline is None and _on_main_thread() and self.installed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def finish(self) -> None:
        self.received = False
        try:
            self._save()
        finally:
            _terminate()

    def _handle(self, *_: object) -> None:
        if os.getpid() != self._pid:  # A forked child has inherited the handler.
            _terminate()
        elif self._deadline is None:  # Schedulers and `timeout` send the signal more than once.
            self._deadline = threading.Timer(GRACE_S, _terminate_from_a_thread)
            self._deadline.daemon = True
            self._deadline.start()
            self.received = True
            if not self.busy:
                self.finish()


def _terminate() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def _terminate_from_a_thread() -> None:
    """Python lets only the main thread change a handler, and that one is stuck."""
    ctypes.CDLL(None).signal(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
