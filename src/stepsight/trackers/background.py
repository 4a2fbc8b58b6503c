"""Calls that can block on a server, kept from holding up the job."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from stepsight.system.messages import Warner

PATIENCE_S = 2  # For a window, between steps.


class Background:
    """Runs calls one after another, on a thread that doesn't keep the process alive and ends when none is left."""

    def __init__(self, lasting: bool = False) -> None:
        """A `lasting` thread starts now and stays, so that no call ever runs on the caller's."""
        self._calls: deque[tuple[Callable[[], None], Warner, str]] = deque()  # The running one stays first.
        self._changed = threading.Condition()
        self._lasting = lasting
        self._waited_in_vain = 0.0  # The longest such wait since the calls last ran out.
        if lasting:
            self._start_thread()

    def start(self, call: Callable[[], None], warner: Warner, action: str) -> None:
        with self._changed:
            self._calls.append((call, warner, action))
            self._changed.notify_all()
            if self._lasting or len(self._calls) > 1:
                return
        try:
            self._start_thread()
        except RuntimeError:  # Some versions of Python start no thread in an exit handler.
            self._run()

    def wait(self, timeout_s: float) -> bool:
        """Say whether every call has ended. A server that has let so long a wait run out is not waited for again."""
        with self._changed:
            if self._changed.wait_for(lambda: not self._calls, timeout_s * (timeout_s > self._waited_in_vain)):
                return True
            self._waited_in_vain = max(self._waited_in_vain, timeout_s)
            return False

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="stepsight-tracker", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._changed:
                call, warner, action = self._changed.wait_for(lambda: self._calls)[0]
            with warner.attempt(action):
                call()
            with self._changed:
                self._calls.popleft()
                if not self._calls:
                    self._waited_in_vain = 0
                    self._changed.notify_all()
                    if not self._lasting:
                        return
