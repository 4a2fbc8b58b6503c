"""`Ledger`: gives each second of a run to one use and one lap."""

from __future__ import annotations

from collections.abc import Callable

from stepsight.live.run.laps import BETWEEN, CHECKPOINT, DATA, GC, OWN, PAUSED, STEPS, VALIDATION, Event, Lap

_MOST_LINES = 200  # In one lap.


class Ledger:
    """Takes a job's events and the looks at its stack, in order of time, and gives each finished lap to `on_lap`.

    A look stands for the time since the last event or look, and for the time until the next event.

    Attributes:
        open_laps: The current lap. While its step may yet turn out to be none, the one before it comes first.
        booked_until: The time up to which the laps are complete.
        steps: How many have been completed.
    """

    def __init__(self, began: float, on_lap: Callable[[Lap], None]) -> None:
        self._on_lap = on_lap
        self._lap = Lap(None, began)
        self.open_laps = [self._lap]
        self.booked_until = began
        self._place = PAUSED  # Or STEPS, or BETWEEN.
        self._fetching = self._validating = self._saving = False
        self._seen: str | None = None  # What the last look found, until the next event.
        self._reports_fetches = self._fetches_between_steps = False
        self._collecting_since: float | None = None
        self._collected = 0.0  # Since `booked_until`.
        self.steps = 0

    def add(self, now: float, event: int, number: int) -> None:
        if event >= Event.COLLECTION:
            self._count_collection(now)
            self._collecting_since = now if event == Event.COLLECTION else None
            return
        self.book(now)
        self._seen = None
        if event <= Event.PROFILED_STEP:
            if self._place == STEPS:
                self._end_step(Event.STEP_CUT)
            self._lap = Lap(number, now, self._lap.number is None, event == Event.PROFILED_STEP)
            self.open_laps.append(self._lap)
            self._place = STEPS
            self._fetching = self._validating = self._saving = False
        elif event <= Event.NO_STEP:
            self._end_step(event)
        elif event == Event.PAUSE:
            if self._place != STEPS:
                self._place = PAUSED
        elif event <= Event.FETCHED:
            self._fetching, self._reports_fetches = event == Event.FETCH, True
        elif event <= Event.VALIDATED:
            self._validating = event == Event.VALIDATION
        elif event <= Event.CHECKPOINTED:
            self._saving = event == Event.CHECKPOINT
        else:
            after_its_end = min(number / 1e3, self._lap.seconds[STEPS])
            self._lap.seconds[STEPS] -= after_its_end
            self._lap.seconds[PAUSED] += after_its_end

    def add_look(self, now: float, seen: str | None, line: str | None) -> None:
        """`seen` is the use that the job's stack showed, if it showed any."""
        if now < self.booked_until:
            return
        self._seen = seen
        if self._place == BETWEEN and not self._reports_fetches:  # Most such fetches are too short to be seen.
            self._fetches_between_steps = seen == DATA
        use, seconds = self.book(now)
        lines = self._lap.lines
        if line is not None and ((use, line) in lines or len(lines) < _MOST_LINES):
            lines[use, line] = lines.get((use, line), 0.0) + seconds

    def book(self, now: float) -> tuple[str, float]:
        """Book the time until `now`. Gives its use, and its seconds without the collector's."""
        if self._collecting_since is not None:
            self._count_collection(now)
        use, seconds = self.current_use(), now - self.booked_until - self._collected
        if seconds < 0:  # A collection came between an event's time and its being noted.
            seconds = 0.0
        self.booked_until += seconds + self._collected
        self._lap.seconds[use] += seconds
        if self._collected:
            self._lap.seconds[OWN if use == OWN else GC] += self._collected
            self._collected = 0.0
        return use, seconds

    def current_use(self) -> str:
        if self._seen is not None and self._seen != DATA:
            return self._seen
        if self._saving:
            return CHECKPOINT
        if self._validating:
            return VALIDATION
        if self._fetching or self._seen or (self._fetches_between_steps and self._place == BETWEEN):
            return DATA
        return self._place

    def _count_collection(self, now: float) -> None:
        if self._collecting_since is not None and now > self._collecting_since:
            self._collected += now - self._collecting_since
            self._collecting_since = now

    def _end_step(self, event: int) -> None:
        if self._place != STEPS:
            return
        self._place, self._fetching = BETWEEN, False
        if event == Event.NO_STEP:
            self._take_step_back()
        else:
            self._on_lap(self.open_laps.pop(0))
        if event == Event.STEP_DONE:
            self.steps += 1
        else:
            self._place = PAUSED

    def _take_step_back(self) -> None:
        """What began as a step was none, so its time joins the lap before."""
        dropped, self._lap = self.open_laps.pop(), self.open_laps[-1]
        instead = {STEPS: VALIDATION, DATA: VALIDATION} if self._validating else {STEPS: PAUSED}
        for use, seconds in dropped.seconds.items():
            self._lap.seconds[instead.get(use, use)] += seconds
        if len(self._lap.lines) < _MOST_LINES:
            self._lap.lines |= {(instead.get(use, use), line): value for (use, line), value in dropped.lines.items()}
