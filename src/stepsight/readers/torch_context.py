"""What a torch trace holds beside its events' times: operators' shapes, Python lines, and a server's ranges."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import pandas as pd
from msgspec import Struct, field

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers.tables import UNKNOWN, Operator

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm", "_addmm_activation")
_CONVOLUTIONS = ("cudnn_convolution", "cudnn_convolution_transpose", "convolution_backward")
MATRIX_OPERATORS = frozenset(f"aten::{name}" for name in (*_PRODUCTS, *_CONVOLUTIONS))


class _Link(Struct, gc=False):
    """The ids in an event's arguments that tie a kernel to its operator."""

    external: int | None = field(default=None, name="External id")
    correlation: int = 0


class _Inputs(_Link):
    dims: list[list[Any]] = field(default_factory=list, name="Input Dims")
    types: list[str] = field(default_factory=list, name="Input type")


def matrix_operators(operators: list[tuple[str, bytes]], kernels: Iterable[bytes]) -> dict[int, Operator]:
    """From the events' arguments, which for kernels come in arrays.

    A kernel carries the external id of the innermost operator that launched it.
    """
    by_external = {}
    with suppress(msgspec.ValidationError):  # They only add detail to a finding.
        for name, args in operators:
            inputs = msgspec.json.decode(args, type=_Inputs)
            shapes = tuple(tuple(dims) for dims in inputs.dims if dims and all(type(size) is int for size in dims))
            if shapes and inputs.types and inputs.external is not None:
                by_external[inputs.external] = Operator(name, shapes, inputs.types[0].removeprefix("c10::").lower())
        if by_external:
            links = chain.from_iterable(map(msgspec.json.Decoder(list[_Link]).decode, kernels))
            return {link.correlation: by_external[link.external] for link in links if link.external in by_external}
    return {}


class Sites(Struct):
    """Samples of the job's current Python line. `capture/torch/call_sites.py` writes them."""

    lines: list[str]
    times: list[int]  # Nanoseconds after the clock mark.
    at: list[int]  # For each time, an index of `lines`.

    def by_time(self, ranges: pd.DataFrame) -> pd.Series[str] | None:
        clock = ranges.loc[ranges["name"] == markers.CLOCK, "end"]
        if clock.empty or len(self.at) != len(self.times):
            return None
        return pd.Series(self.at, pd.Index(self.times) + clock.iloc[0]).map(dict(enumerate(self.lines))).dropna()


class RangeLog(Struct):
    """A server's ranges, on Python's clock. `capture/torch/threaded.py` writes them."""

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
