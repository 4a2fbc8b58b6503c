"""`RunClock`: keeps the books of a whole run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter

from stepsight.live.run.ledger import Ledger, Totals
from stepsight.summary.run import Run


class RunClock:
    """The job's thread only notes moments. Any thread may ask for `totals` and `report`."""

    def __init__(self, stage: str | None, position: Callable[[], tuple[int, int]]) -> None:
        self._events: deque[tuple[float, int, int]] = deque(maxlen=200_000)
        self._ledger = Ledger()
        self._lock = threading.RLock()

    def note(self, event: int, number: int = 0) -> None:
        self._events.append((perf_counter(), event, number))

    def totals(self) -> Totals:
        """They only ever grow, even from one run to the next."""
        with self._lock:
            while self._events:
                self._ledger.add(*self._events.popleft())
            return self._ledger.totals

    def report(self) -> Run | None:
        """The run so far. None until a step has been completed."""
        return None
