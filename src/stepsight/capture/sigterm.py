"""Saving a window from SIGTERM, whose default action would end the job at once."""

from __future__ import annotations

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

    def install(self) -> None:
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def remove(self) -> None:
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def finish(self) -> None:
        self.received = False
        try:
            self._save()
        finally:
            _terminate()

    def _handle(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != self._pid:  # A forked child has inherited the handler.
            _terminate()
            return
        deadline = threading.Timer(GRACE_S, _terminate)
        deadline.daemon = True
        deadline.start()
        self.received = True
        if not self.busy:
            self.finish()


def _terminate() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
