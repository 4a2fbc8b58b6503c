"""Waiting for a condition that nothing signals. The watchdog script imports this, so keep to the standard library."""

from __future__ import annotations

import time
from collections.abc import Callable


def wait_until(done: Callable[[], object], timeout_s: float, interval_s: float = 0.05) -> bool:
    """Call `done` until it gives a true value, and return False if the time runs out. It is called at least once."""
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval_s)
    return True
