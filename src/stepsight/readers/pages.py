"""Columns of integers, straight from the pages of an SQLite file. That is several times as fast as any query.

The layout is that of SQLite's "Database File Format", which is fixed for all of version 3. Only plain rows are read
here. Anything else, damage included, raises NotPlain and is left to SQLite.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_INTERIOR, _LEAF = 5, 13  # The first byte of a table's page.
_MOST_LEVELS = 20
_OVERFLOW_MARGIN = 35  # A row within this many bytes of a page's size continues on another page.
# A row's header has a type for each value: NULL, six sizes of integer, a float, the constants 0 and 1, two that are
# reserved, and then blobs and texts by their length.
_NULL, _FLOAT, _ZERO, _ONE = 0, 7, 8, 9
_SIZES = np.array([0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0, *(kind // 2 - 6 for kind in range(12, 128))])

_Integers = NDArray[np.int64]


class NotPlain(Exception):
    """The table has rows that only SQLite itself can read."""


class Pages:
    """Finds a table's leaf pages in a database file, and decodes their integers with numpy."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            header = file.read(100)
        size = int.from_bytes(header[16:18], "big")
        self.size = 2**16 if size == 1 else size
        self._usable = self.size - int.from_bytes(header[20:21], "big")

    def leaves(self, root: int) -> _Integers:
        """The numbers of the pages that hold a table's rows, in order. They are all equally deep in its tree."""
        level = np.array([root])
        for _ in range(_MOST_LEVELS):
            if self._read(level[:1])[0] == _LEAF:
                return level
            data = self._read(level)
            cells = self._cells(data, _INTERIOR, header=12)
            last = np.arange(len(level)) * self.size + 8  # A page's last child is in its header.
            pointers = np.insert(cells, np.searchsorted(cells // self.size, np.arange(len(level)), "right"), last)
            level = _at_each_byte(data, ">u4")[pointers].astype(np.int64)
            _require(len(level) * self.size <= self._path.stat().st_size)
        raise NotPlain

    def integers(self, leaves: _Integers, width: int, wanted: Mapping[int, int | None]) -> dict[int, _Integers]:
        """Of a table's `width` columns, those in `wanted`. It gives what NULL reads as, or None to allow no NULL."""
        _require(1 + width < 128)  # So that the size of a row's header takes one byte.
        data = self._read(leaves)
        try:
            length, at = _varint(data, self._cells(data, _LEAF, header=8))
            _, at = _varint(data, at)  # The rowid.
            end = at + length
            _require((length <= self._usable - _OVERFLOW_MARGIN).all() and (data[at] == 1 + width).all())
            types = np.ascontiguousarray(sliding_window_view(data, width)[at + 1].T)
            at += 1 + width
            words, found = _at_each_byte(data, ">i8"), {}
            for column, kinds in enumerate(types):
                sizes = _SIZES.take(kinds)
                if column in wanted:
                    found[column] = _values(words[at], kinds, sizes, wanted[column])
                at += sizes
        except IndexError:  # A type that takes more than one byte, or a place past the end.
            raise NotPlain from None
        _require((at == end).all())
        return found

    def _read(self, numbers: _Integers) -> NDArray[np.uint8]:
        """The pages end to end, and some zeros so that a whole word can be read at any byte."""
        _require(numbers.min() > 1)  # The first page holds the schema.
        data = np.zeros(len(numbers) * self.size + 8, np.uint8)
        breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
        with self._path.open("rb") as file:
            for first, last in zip([0, *breaks], [*breaks, len(numbers)], strict=True):
                run = data[first * self.size : last * self.size]
                file.seek((numbers[first] - 1) * self.size)
                _require(file.readinto(run.data) == len(run))
        return data

    def _cells(self, data: NDArray[np.uint8], kind: int, header: int) -> _Integers:
        """Where each row or child begins. A page lists them after its header."""
        pages = data[:-8].reshape(-1, self.size)
        counts = pages[:, 3].astype(np.int64) << 8 | pages[:, 4]
        listed = pages.view(">u2")[:, header // 2 :][:, : counts.max()]
        _require((pages[:, 0] == kind).all() and listed.shape[1] == counts.max())
        offsets = listed[np.arange(listed.shape[1]) < counts[:, None]].astype(np.int64)
        _require(((offsets >= header) & (offsets <= self._usable - 4)).all())
        return offsets + np.repeat(np.arange(len(pages)) * self.size, counts)


def _values(words: _Integers, kinds: NDArray[np.uint8], sizes: _Integers, null: int | None) -> _Integers:
    """Each value is at the top of its word, or else is given by its type alone."""
    _require(kinds.max(initial=0) <= _ONE and not (kinds == _FLOAT).any())
    values = words >> (64 - 8 * sizes)
    if not sizes.all():
        _require(null is not None or not (kinds == _NULL).any())
        values = np.where(sizes, values, np.where(kinds == _NULL, null or 0, kinds == _ONE))
    return values


def _varint(data: NDArray[np.uint8], at: _Integers) -> tuple[_Integers, _Integers]:
    """The numbers at these places, and where they end. A byte gives seven bits. Its eighth says that more follow."""
    values, more = np.zeros_like(at), np.ones(len(at), dtype=bool)
    for _ in range(8):
        byte = data[at]
        values = np.where(more, values << 7 | byte & 127, values)
        at = at + more
        more &= byte > 127
        if not more.any():
            return values, at
    raise NotPlain


def _at_each_byte(data: NDArray[np.uint8], kind: str) -> _Integers:
    return np.ndarray(len(data) - 7, kind, data, strides=(1,))


def _require(condition: object) -> None:
    if not condition:
        raise NotPlain
