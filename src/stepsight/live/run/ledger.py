"""Turns the moments that a job notes into its steps' seconds."""

from __future__ import annotations

from typing import NamedTuple


class Event:
    """What the job notes. These are plain numbers, since an enum's members are slower to look up."""

    STEP, PROFILED_STEP, FETCH, FETCHED, STEP_DONE, STEP_CUT, NO_STEP, PAUSE = range(8)
    VALIDATION, VALIDATED, CHECKPOINT, CHECKPOINTED = range(8, 12)


class Totals(NamedTuple):
    """Of the completed steps. A step's seconds run from the end of the one before it, unless the job paused there.

    They leave out validation, checkpoints, compilation and stepsight's own work.
    """

    steps: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    profiled_steps: int = 0  # Those of `steps` that a window slowed.


class Ledger:
    """Gives each second between two events to what the job was doing."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._since = self._seconds = self._data = 0.0
        self._running = self._fetching = self._profiled = self._saving = False

    def add(self, now: float, event: int, number: int) -> None:
        if self._running and not self._saving:
            self._seconds += now - self._since
            self._data += now - self._since if self._fetching else 0
        self._since, self._fetching = now, event == Event.FETCH
        if event in (Event.STEP, Event.PROFILED_STEP):
            self._running, self._profiled = True, event == Event.PROFILED_STEP
        elif event == Event.STEP_DONE:
            steps, seconds, data, profiled = self.totals
            self.totals = Totals(steps + 1, seconds + self._seconds, data + self._data, profiled + self._profiled)
            self._seconds = self._data = 0.0
        elif event in (Event.PAUSE, Event.VALIDATION):
            self._running, self._seconds, self._data = False, 0.0, 0.0
        elif event in (Event.CHECKPOINT, Event.CHECKPOINTED):
            self._saving = event == Event.CHECKPOINT
