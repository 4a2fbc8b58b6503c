"""The log of ranges in a server's torch trace. `capture/torch/threaded.py` writes it, on Python's clock."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

from msgspec import Struct

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers.tables import UNKNOWN


class RangeLog(Struct):
    """A server's ranges, with the readings that map their clock and threads to the trace's."""

    clock: list[tuple[int, int]]  # Around each of the trace's clock ranges: half at its start, and half at its end.
    threads: dict[int, int]  # From the system's id of a thread to its pthread id.
    ranges: list[str]  # Start, end, thread and label.


def logged_ranges(
    log: RangeLog, clock: list[tuple[int, int]], launchers: set[int]
) -> Iterator[tuple[int, int, int, str, int, bool, int]]:
    """Rows of RANGES. `clock` holds the trace's own times of the clock ranges, and `launchers` its CUDA threads."""
    if len(clock) != len(log.clock) or len(clock) < 2:
        raise StepsightError("the trace has lost the ranges that time its calls. Record it again.")
    readings = [  # The uncertainty, Python's time and the trace's time.
        (after - before, (before + after) // 2, (start + end) // 2)
        for (before, after), (start, end) in zip(log.clock, sorted(clock), strict=True)
    ]
    half = len(readings) // 2
    (_, ours, theirs), (_, our_end, their_end) = min(readings[:half]), min(readings[half:])
    rate = (their_end - theirs) / max(our_end - ours, 1)

    def time(text: str) -> int:
        return theirs + round((int(text) - ours) * rate)

    def in_trace(thread: int) -> int:
        """torch gives a thread that it doesn't know by the low bits of its pthread id."""
        return thread if thread in launchers else abs(ctypes.c_int32(log.threads.get(thread, thread)).value)

    for line in log.ranges:
        start, end, thread, label = line.split(" ", 3)
        name, number = markers.from_label(label)
        if name == markers.BUSY_THREAD and number is not None:
            number = in_trace(number)
        yield time(start), time(end), 0, name, UNKNOWN if number is None else number, True, in_trace(int(thread))
