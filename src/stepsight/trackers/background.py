"""Calls that can block on a server, kept from holding up the job."""

from __future__ import annotations

import threading
from collections.abc import Callable

from stepsight.messages import Warner


class Background:
    """Runs calls one after another, on threads that don't keep the process alive."""

    def __init__(self) -> None:
        self._last: threading.Thread | None = None

    def start(self, call: Callable[[], None], warner: Warner, action: str) -> None:
        previous = self._last

        def in_turn() -> None:
            if previous is not None:
                previous.join()
            with warner.attempt(action):
                call()

        thread = threading.Thread(target=in_turn, name="stepsight-tracker", daemon=True)
        try:
            thread.start()
            self._last = thread
        except RuntimeError:  # Some versions of Python start no thread in an exit handler.
            thread.run()

    def wait(self, timeout_s: float) -> bool:
        """Say whether every call has ended."""
        if self._last is not None:
            self._last.join(timeout_s)
        return self._last is None or not self._last.is_alive()
