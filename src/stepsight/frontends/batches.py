"""What `Profiler.steps` returns."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Batches(Generator[_T, None, None]):
    """A generator of a loader's batches that has the loader's `len()`, for progress bars and schedules."""

    def __init__(self, generator: Generator[_T, None, None], loader: Iterable[_T]) -> None:
        self._generator = generator
        self._loader: Any = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> _T:
        return next(self._generator)

    def send(self, value: None) -> _T:
        return self._generator.send(value)

    def throw(self, *error: Any) -> _T:
        return self._generator.throw(*error)
