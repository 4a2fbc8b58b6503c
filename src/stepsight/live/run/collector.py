"""Notes the start and end of each garbage collection, on any thread, for a whole run.

The callback has no Python code in it. Such code would run the handler of a signal that came during the collection, and
Python ignores what a callback raises, so Ctrl-C would be lost. torch.compile would see it too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import repeat
from time import perf_counter
from typing import Any

from stepsight.live.run.laps import Event, Moment


def collector_callback(note: Callable[[Moment], None]) -> Callable[[str, dict[str, int]], Any]:
    """For `gc.callbacks`. `note` must be built in too, as a deque's `append` is.

    Python calls it with "start" or "stop". It reads the property of that name, and that notes the moment.
    """

    def noting(event: int) -> property:
        moments = zip(iter(perf_counter, None), repeat(event), repeat(0))
        return property(partial(next, map(note, moments)))

    class Phases:
        start, stop = noting(Event.COLLECTION), noting(Event.COLLECTED)

    return partial(getattr, Phases())
