"""torch's operators in its own traces, whose events give their inputs' shapes, types and settings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, zip_longest
from math import prod
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from stepsight.readers.operators import CONVOLUTION, CONVOLUTION_BACKWARD, CONVOLUTIONS, SDPA, Operator, Shape, is_shape
from stepsight.readers.tables import UNKNOWN

_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long int": "int64",
    "long": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
}
_WITH_SETTINGS = (*CONVOLUTIONS, SDPA)
_NOTHING = Raw(b"[]")


class _Arguments(Struct, gc=False):
    """The inputs stay text until the end, since most calls repeat an earlier one's."""

    id: int = field(default=UNKNOWN, name="External id")
    sequence: int = field(default=UNKNOWN, name="Sequence number")
    dims: Raw = field(default=_NOTHING, name="Input Dims")
    types: Raw = field(default=_NOTHING, name="Input type")
    strides: Raw = field(default=_NOTHING, name="Input Strides")
    settings: Raw = field(default=_NOTHING, name="Concrete Inputs")


class OperatorReader:
    """Numbers the distinct operators among a trace's events."""

    def __init__(self) -> None:
        self._decode = msgspec.json.Decoder(_Arguments, strict=False).decode
        self._numbers: dict[tuple[Any, ...], int] = defaultdict(count().__next__)  # By name and inputs.

    def columns(self, names: list[str], texts: list[Raw]) -> dict[str, NDArray[np.int64]]:
        """The columns `operator`, `id` and `sequence` of OPERATOR_CALLS, from events' names and arguments."""
        try:
            args = list(map(self._decode, texts))
        except msgspec.ValidationError:  # One odd operator must not cost the trace.
            args = list(map(self._decode_or_ignore, texts))
        inputs = (map(bytes, map(attrgetter(part), args)) for part in ("dims", "types", "strides"))
        settings = (
            bytes(each.settings) if name in _WITH_SETTINGS else b"[]" for name, each in zip(names, args, strict=True)
        )
        columns = {
            "operator": map(self._numbers.__getitem__, zip(names, *inputs, settings, strict=True)),
            "id": map(attrgetter("id"), args),
            "sequence": map(attrgetter("sequence"), args),
        }
        return {name: np.fromiter(values, np.int64, len(args)) for name, values in columns.items()}

    def operators(self) -> list[Operator]:
        return [_operator(name, *map(_list, texts)) for name, *texts in self._numbers]

    def _decode_or_ignore(self, text: Raw) -> _Arguments:
        with suppress(msgspec.ValidationError):
            return self._decode(text)
        return _Arguments()


def _list(text: bytes) -> list[Any]:
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(text, type=list)
    return []


def _operator(name: str, dims: list[Any], types: list[Any], strides: list[Any], settings: list[Any]) -> Operator:
    if not (tensors := list(_tensors(dims, types, strides))):
        return Operator(name)
    shapes, dtypes, elements = zip(*tensors, strict=True)
    if name == SDPA:
        return Operator(name, shapes, dtypes, elements, is_causal=settings[5] == "True" if settings[5:] else None)
    outputs: tuple[Shape, ...] = ()
    with suppress(ValueError, IndexError, ZeroDivisionError):  # Before torch 2.1, a trace has no settings.
        if name == CONVOLUTION:
            outputs = (_convolution_output(shapes[0], shapes[1], settings),)
        elif name == CONVOLUTION_BACKWARD:
            of_input, of_weight, _ = (word == "True" for word in re.findall("True|False", str(settings[10])))
            outputs = (shapes[1] if of_input else (), shapes[2] if of_weight else ())
    return Operator(name, shapes, dtypes, elements, outputs)


def _tensors(dims: list[Any], types: list[Any], strides: list[Any]) -> Iterator[tuple[Shape, str | None, int]]:
    """The shape, type and stored elements of each tensor input. Those in a list have no type."""
    for sizes, kind, steps in zip_longest(dims, types, strides):
        if is_shape(sizes):
            dtype = str(kind).removeprefix("c10::").lower() if kind else ""
            if not (isinstance(steps, list) and len(steps) == len(sizes)):
                steps = sizes
            stored = prod(size for size, step in zip(sizes, steps, strict=True) if step != 0 or size == 0)
            yield tuple(sizes), _DTYPES.get(dtype, dtype) or None, stored
        elif isinstance(sizes, list):
            yield from ((tuple(each), None, prod(each)) for each in sizes if is_shape(each))


def _convolution_output(image: Shape, weight: Shape, settings: list[Any]) -> Shape:
    """`settings` are the arguments of `aten::convolution`, as text."""

    def along(argument: int, axis: int) -> int:
        values = re.findall(r"\d{1,9}", str(settings[argument]))
        return int(values[axis] if len(values) > 1 else values[0])

    is_transposed, sizes = settings[6] == "True", []
    for axis, (size, kernel) in enumerate(zip(image[2:], weight[2:], strict=True)):
        stride, padding, reach = along(3, axis), along(4, axis), along(5, axis) * (kernel - 1)
        if is_transposed:
            sizes.append((size - 1) * stride - 2 * padding + reach + along(7, axis) + 1)
        else:
            sizes.append((size + 2 * padding - reach - 1) // stride + 1)
    output = (image[0], weight[1] * along(8, 0) if is_transposed else weight[0], *sizes)
    return output if is_shape(output) else ()
