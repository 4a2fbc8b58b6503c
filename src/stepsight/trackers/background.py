"""Calls that can block on a server, kept from holding up the job."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from stepsight.messages import Warner


class Background:
    """Runs calls one after another, on a thread that doesn't keep the process alive and ends when none is left."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[[], None], Warner, str]] = deque()  # The running one stays first.
        self._changed = threading.Condition()

    def start(self, call: Callable[[], None], warner: Warner, action: str) -> None:
        with self._changed:
            self._calls.append((call, warner, action))
            if len(self._calls) > 1:
                return
        try:
            threading.Thread(target=self._run, name="stepsight-tracker", daemon=True).start()
        except RuntimeError:  # Some versions of Python start no thread in an exit handler.
            self._run()

    def wait(self, timeout_s: float) -> bool:
        """Say whether every call has ended."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._calls, timeout_s)

    def _run(self) -> None:
        while True:
            call, warner, action = self._calls[0]
            with warner.attempt(action):
                call()
            with self._changed:
                self._calls.popleft()
                if not self._calls:
                    self._changed.notify_all()
                    return
