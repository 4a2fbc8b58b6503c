"""The samples and tokens in a step, from the shapes of its batches. No value is read, and no tensor is kept."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections import UserDict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from stepsight.capture.model.calls import Call

_MOST_DEPTH, _MOST_ITEMS = 4, 64  # Of a batch's containers, which can hold long lists of text.
_KEPT_SIZES = 1000
_TOKEN_IDS = "input_ids"
_ID_TYPES = ("int16", "uint16", "int32", "uint32", "int64")
_PLAIN_TYPES = frozenset((str, bytes, int, float))

_Shape = tuple[int, ...]


class _Array(NamedTuple):
    """A tensor or a NumPy array in a batch, other than a scalar."""

    key: object
    shape: _Shape
    dtype: object

    @property
    def is_integer(self) -> bool:
        return str(self.dtype).removeprefix("torch.") in _ID_TYPES

    @property
    def could_be_ids(self) -> bool:
        return self.is_integer and len(self.shape) == 2


_Batch = tuple[_Array, ...]


class BatchCounter:
    """Is shown a window's batches and, in its detail, the model's inputs. It gives no figure that would be a guess."""

    def __init__(self, batch_size: int | None) -> None:
        """`batch_size` is the user's word on the samples in a batch."""
        self._batch_size = batch_size
        self._step: list[_Batch] = []  # The open step's.
        self._timed_steps: list[list[_Batch]] = []
        self._detail: list[_Batch] = []
        self._inputs: dict[int, list[_Batch]] = {}  # The model's in the detail, by the backward passes before them.
        self._embedded: set[_Shape] = set()  # What embeddings were given in the detail.
        self._sizes: dict[_Batch, tuple[int | None, int | None]] = {}

    def add_batch(self, batch: object) -> None:
        self._step.append(())  # Stays empty, and so uncounted, if the batch can't be read.
        self._step[-1] = tuple(_arrays(batch))

    def size(self, batch: object) -> tuple[int | None, int | None]:
        """The samples and tokens in a batch outside the window. It runs in every step, so it has to be quick."""
        arrays = tuple(_arrays(batch))
        if (size := self._sizes.get(arrays)) is None:
            if len(self._sizes) >= _KEPT_SIZES:
                self._sizes.clear()
            tokens = _named_tokens(arrays) or self._embedded_tokens(self._detail, arrays)
            size = self._sizes[arrays] = self._batch_size or _samples(arrays), tokens
        return size

    def end_step(self, *, is_timed: bool) -> None:
        """Call for a step that ran to its end."""
        if is_timed:
            self._timed_steps.append(self._step)
        elif not self._detail:
            self._detail = self._step
        self.drop_step()

    def drop_step(self) -> None:
        self._step = []

    def add_model_call(self, call: Call, backward_passes: int) -> None:
        self._inputs.setdefault(backward_passes, []).append(tuple(_arrays((call.args, call.kwargs))))

    def add_layer_call(self, call: Call) -> None:
        """Compiled code hides its embeddings' calls. If it has an embedding, its first input is taken for theirs."""
        embedding = sys.modules["torch"].nn.Embedding
        parts = call.module.modules() if call.is_compiled else [call.module]
        if any(isinstance(part, embedding) for part in parts):
            first = next(iter(_arrays((call.args, call.kwargs))), None)
            if first is not None and first.could_be_ids:
                self._embedded.add(first.shape)

    def facts(self) -> dict[str, float | None]:
        steps, detail = self._timed_steps, self._detail
        if not any(batch for step in steps for batch in step) and (inputs := self._micro_batches()):
            steps, detail = [inputs], inputs
        samples = _mean(steps, _samples)
        if self._batch_size is not None and steps:
            samples = self._batch_size * fmean(len(step) or 1 for step in steps)
        tokens = _mean(steps, _named_tokens) or _mean(steps, partial(self._embedded_tokens, detail))
        return {"samples_per_step": samples, "tokens_per_step": tokens}

    def _micro_batches(self) -> list[_Batch]:
        """The model's inputs. Two calls with no backward pass between them may be for the same samples."""
        calls = list(self._inputs.values())
        return [each[0] for each in calls] if all(len(each) == 1 for each in calls) else []

    def _embedded_tokens(self, detail: list[_Batch], batch: _Batch) -> int | None:
        """Count the tensor that fed an embedding in the detail: whole, or less the column that is only a target."""
        if not detail or len(batch) != len(detail[0]):
            return None
        for targets in (0, 1):
            for example, array in zip(detail[0], batch, strict=True):
                if example.could_be_ids and (example.shape[0], example.shape[1] - targets) in self._embedded:
                    return array.shape[0] * (array.shape[1] - targets) if array.could_be_ids else None
        return None


def _mean(steps: list[list[_Batch]], count: Callable[[_Batch], int | None]) -> float | None:
    """Per step, if every step has batches and each of those has a count."""
    counts = [count(batch) for step in steps for batch in step]
    return sum(filter(None, counts)) / len(steps) if steps and all(steps) and all(counts) else None


def _samples(batch: _Batch) -> int | None:
    """The first dimension, where the tensors agree on it or the token ids settle it."""
    shapes = [array.shape for array in batch]
    is_one_vector = len(shapes) == 1 and len(shapes[0]) == 1
    is_list_of_images = len(shapes) > 1 and all(len(shape) == 3 and shape[0] in (1, 3) for shape in shapes)
    ids = [array.shape for array in batch if array.key == _TOKEN_IDS]
    if is_one_vector or is_list_of_images or any(len(shape) < 2 for shape in ids):
        return None
    sizes = {shape[0] for shape in shapes}
    if len(sizes) > 1:
        sizes = {shape[0] for shape in ids} - {1}  # One row can be many samples, packed.
    return sizes.pop() if len(sizes) == 1 else None


def _named_tokens(batch: _Batch) -> int | None:
    return sum(math.prod(array.shape) for array in batch if array.key == _TOKEN_IDS and array.is_integer) or None


def _arrays(thing: Any) -> list[_Array]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    found: list[_Array] = []
    _add_arrays(found, [(None, thing)], (torch.Tensor if torch else (), numpy.ndarray if numpy else ()), depth=0)
    return found


def _add_arrays(found: list[_Array], parts: Iterable[tuple[object, Any]], array_types: Any, depth: int) -> None:
    for name, part in parts:
        if isinstance(part, array_types):
            if not getattr(part, "is_nested", False) and (shape := tuple(part.shape)):
                found.append(_Array(name if isinstance(name, str) else None, shape, part.dtype))
        elif depth < _MOST_DEPTH and type(part) not in _PLAIN_TYPES:
            _add_arrays(found, itertools.islice(_parts(part), _MOST_ITEMS), array_types, depth + 1)


def _parts(thing: Any) -> Iterable[tuple[object, Any]]:
    """Only of containers that hold their parts. Any other might load them."""
    if isinstance(thing, dict):
        return dict.items(thing)
    if isinstance(thing, (tuple, list)):
        return zip(getattr(thing, "_fields", itertools.count()), thing, strict=False)
    if isinstance(thing, UserDict):  # Such as transformers' BatchEncoding.
        return thing.data.items()
    if dataclasses.is_dataclass(thing):
        return ((field.name, getattr(thing, field.name, None)) for field in dataclasses.fields(thing))
    return ()
