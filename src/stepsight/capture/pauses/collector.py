"""Times Python's garbage collector while a window is open."""

from __future__ import annotations

import gc
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

from stepsight import markers
from stepsight.capture.line_names import PACKAGE_FILES, job_line
from stepsight.capture.pauses.signals import SignalRescue

MAX_COLLECTIONS = 5000
_OLDEST_GENERATION = 2
_LONG_NS = 1_000_000


class _Origin(NamedTuple):
    """What set a collection off."""

    is_explicit: bool
    generation: int
    line: str | None = None  # Not for a short automatic collection, where finding it would cost as much again.


class CollectorWatch:
    """Notes each collection between `start` and `stop`. One on any thread stops them all, so all count."""

    def __init__(self) -> None:
        self._collections: list[tuple[_Origin, int, int]] = []  # With its start and end, on `perf_counter_ns`.
        self._running: tuple[_Origin, int] | None = None
        self._signals = SignalRescue(self._on_collection.__code__)

    def start(self) -> None:
        self._signals.start()
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._signals.stop()

    def marks(self, now_ns: int) -> Iterator[str]:
        """One for each origin."""
        by_origin = defaultdict(list)
        for origin, start, end in self._collections:
            by_origin[origin].append((start, end))
        for origin, spans in by_origin.items():
            yield markers.facts_mark(
                markers.COLLECTIONS,
                explicit=origin.is_explicit,
                generation=origin.generation,
                line=markers.word(origin.line),
                ago_ms=markers.listed((now_ns - start) / 1e6 for start, _ in spans),
                ms=markers.listed((end - start) / 1e6 for start, end in spans),
            )

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        """torch.compile leaves this alone only because it touches no tensor."""
        frame = sys._getframe().f_back
        if phase == "start":
            origin = _origin(frame, info["generation"])
            self._running = None if origin is None else (origin, time.perf_counter_ns())
        elif self._running is not None and len(self._collections) < MAX_COLLECTIONS:
            (origin, start), end = self._running, time.perf_counter_ns()
            if origin.is_explicit or end - start > _LONG_NS:
                origin = origin._replace(line=job_line(frame))
            self._collections.append((origin, start, end))


def _origin(frame: FrameType | None, generation: int) -> _Origin | None:
    """None for a collection that stepsight's own work set off.

    Python doesn't say whether it was asked to collect. It was if none was due, or if it collects everything in a
    function that calls `collect`.
    """
    threshold = gc.get_threshold()[0]
    # Some objects can be freed between the moment that a collection falls due and its start.
    was_due = gc.isenabled() and threshold > 0 and gc.get_count()[0] > 0.9 * threshold
    calls_collect = frame is not None and "collect" in frame.f_code.co_names
    if not was_due or (calls_collect and generation == _OLDEST_GENERATION):
        return _Origin(is_explicit=True, generation=generation)
    if frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FILES):
        return None
    return _Origin(is_explicit=False, generation=generation)
