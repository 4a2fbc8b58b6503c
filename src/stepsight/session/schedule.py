"""Which steps are recorded, and which are timed for comparison. Steps count from zero."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace

_BASELINE_STEPS = 10


@dataclass(frozen=True)
class Schedule:
    """Windows of `count` steps: the first at step `skip`, and with `every` one more every so many steps."""

    skip: int | None  # With None, no window is scheduled.
    count: int
    every: int | None = None

    def for_run_from(self, first_step: int) -> Schedule:
        """A resumed run that begins after its only window counts `skip` from where it begins."""
        if self.skip is None or self.upcoming(first_step) is not None:
            return self
        return replace(self, skip=first_step + self.skip)

    def starting_from(self, step: int) -> range | None:
        """The first window that starts at this step or later."""
        return self.upcoming(step + self.count - 1)

    def upcoming(self, step: int) -> range | None:
        """The window that holds this step, or else the next one."""
        if (start := self.skip) is None:
            return None
        if step >= start + self.count:
            if self.every is None:
                return None
            start += ((step - start - self.count) // self.every + 1) * self.every
        return range(start, start + self.count)

    def last_overlapping(self, steps: range) -> range | None:
        """The window that holds the last of these steps, if one does."""
        window = self.upcoming(steps[-1])
        return window if window is not None and steps[-1] in window else None

    def unscheduled_from(self, step: int) -> range:
        """The steps from this one on that can be in neither a window nor its baseline."""
        window = self.upcoming(step)
        return range(step, sys.maxsize if window is None else window.start - _BASELINE_STEPS - self.count)

    def baseline(self, window: range, first_step: int) -> range:
        """The steps just before a window, in a run that began at `first_step`.

        They are never the first half of the steps since the run began or since the last window, which warm up or
        recover. Where there are enough they come in multiples of `count`, and so in whole accumulation cycles.
        """
        since = first_step
        if self.every is not None and window.start != self.skip:
            since = max(since, window.stop - self.every)
        wanted = math.ceil(_BASELINE_STEPS / self.count) * self.count
        steps = min(wanted, max(window.start - since, 0) // 2)
        if steps > self.count:
            steps -= steps % self.count
        return range(window.start - steps, window.start)
