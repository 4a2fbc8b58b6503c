"""What a torch trace says of the code behind its CUDA calls: operators with their shapes, and Python lines."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import pandas as pd
from msgspec import Struct, field

from stepsight import markers
from stepsight.readers.tables import RANGES, UNKNOWN, LaunchId, Operator, table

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


def matrix_operators(operators: list[tuple[str, bytes]], kernels: Iterable[bytes]) -> dict[LaunchId, Operator]:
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
            return {(0, link.correlation): by_external[link.external] for link in links if link.external in by_external}
    return {}


class Sites(Struct):
    """Samples of the job's current Python line. `capture/torch/backend.py` writes them."""

    lines: list[str]
    times: list[int]  # Nanoseconds after the clock mark.
    at: list[int]  # For each time, an index of `lines`.

    def added_to(self, ranges: pd.DataFrame) -> pd.DataFrame:
        """With a mark for each sample, as nsys has them."""
        clock = ranges.loc[ranges["name"] == markers.CLOCK, "end"]
        if clock.empty or not self.times or len(self.at) != len(self.times):
            return ranges
        names = {index: f"{markers.LINE} {line}" for index, line in enumerate(self.lines)}
        times = (int(clock.iloc[0]) + time for time in self.times)
        rows = (
            (time, time, 0, names[index], UNKNOWN, True, UNKNOWN)
            for time, index in zip(times, self.at, strict=True)
            if index in names
        )
        return pd.concat([ranges, table(rows, RANGES)], ignore_index=True)
