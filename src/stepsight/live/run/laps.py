"""The words of a run's books: the events that a job notes, and the laps into which they cut its time."""

from __future__ import annotations

from collections import defaultdict


class Event:
    """What a job notes. These are plain numbers, since an enum's members are slower to look up."""

    STEP, PROFILED_STEP, STEP_DONE, STEP_CUT, NO_STEP, PAUSE = range(6)
    FETCH, FETCHED, VALIDATION, VALIDATED, CHECKPOINT, CHECKPOINTED = range(6, 12)
    WAS_OVER = 12  # The open step ended so many milliseconds ago, which only shows now.
    COLLECTION, COLLECTED = range(13, 15)


Moment = tuple[float, int, int]  # The time on `perf_counter`, an `Event`, and the number of a step that begins.

# What a second can go to. The first six are parts of the wall clock, and the others make up `other`.
STEPS, DATA, VALIDATION, CHECKPOINT, COMPILE, GC = "steps", "data", "validation", "checkpoint", "compile", "gc"
BETWEEN = "between"  # From a step's end until the next one's start.
PAUSED = "paused"  # The same, once the job has said that it pauses, and before the first step.
OWN = "own"  # stepsight's work.


class Lap:
    """The time from one step's start until the next one's.

    Attributes:
        number: The step's. None for the time before the first.
        seconds: By what they went to.
        lines: The seconds for which the job was seen at each line, in a long lap.
    """

    __slots__ = ("began", "is_first", "is_profiled", "lines", "number", "seconds")

    def __init__(self, number: int | None, began: float, is_first: bool = False, is_profiled: bool = False) -> None:
        self.number, self.began, self.is_first, self.is_profiled = number, began, is_first, is_profiled
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.lines: dict[tuple[str, str], float] = {}  # By what the time went to, and the line.

    def spent(self, *uses: str) -> float:
        return sum(self.seconds.get(use, 0.0) for use in uses)

    def main_line(self, *uses: str) -> str | None:
        seen = [(seconds, line) for (use, line), seconds in self.lines.items() if use in uses]
        return max(seen)[1] if seen else None
