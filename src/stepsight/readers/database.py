"""An nsys export as a source of rows and columns. Any table, and many columns, can be missing from one."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepsight.errors import StepsightError
from stepsight.readers.pages import NotPlain, Pages
from stepsight.readers.tables import UNKNOWN
from stepsight.system.progress import Progress

BATCH_BYTES = 2**21  # Of pages.
BATCH_ROWS = 100_000  # Of a query.
_MOST_BATCHES = 2000
_THREADS = 2  # More would take cores from a job that is still running.
_OPTIONAL = re.compile(r"\{(\w+)\}")

_T = TypeVar("_T")
_Values = NDArray[np.int64]


class Database:
    """Reads an export's tables without changing the file.

    In a query, a {column} in braces reads as UNKNOWN where it is absent or NULL. An absent table has no rows.
    """

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"  # Takes no lock, and writes no file beside it.
        self._path = path
        self._roots = dict(self._fetch("select name, rootpage from sqlite_master where type = 'table'"))
        self.tables = set(self._roots)

    def rows(self, table: str, columns: str, where: str = "") -> list[Any]:
        return self._fetch(self._query(table, columns, where)) if table in self.tables else []

    def integers(self, table: str, columns: Sequence[str], where: str = "") -> _Values:
        """One row of the result for each column."""
        found = None if where else self._from_pages(table, columns)
        return self._from_queries(table, columns, where or "1") if found is None else found

    def spans(self, table: str, columns: Sequence[str]) -> _Values:
        """`integers` of the rows that don't end before they start. `start` and `end` are among the columns."""
        if (found := self._from_pages(table, columns)) is None:
            return self._from_queries(table, columns, "end >= start")
        kept = found[columns.index("end")] >= found[columns.index("start")]
        return found if kept.all() else found.compress(kept, axis=1)

    def _from_pages(self, table: str, columns: Sequence[str]) -> _Values | None:
        """None unless the columns are plain names, and hold only integers or, if in braces, NULL."""
        layout = self._fetch(f"pragma table_info({table})")
        places = {spelling: place for place, name, *_ in layout for spelling in (name, f"{{{name}}}")}
        known = all(column in places or _OPTIONAL.fullmatch(column) for column in columns)
        if table not in self.tables or not known or any(is_key for *_, is_key in layout):  # A key may be the rowid.
            return None
        wanted = {places[each]: UNKNOWN if _OPTIONAL.fullmatch(each) else None for each in columns if each in places}
        pages, count = Pages(self._path), self._count(table)

        def batch(leaves: _Values) -> Sequence[_Values]:
            found = pages.integers(leaves, len(layout), wanted)
            return np.broadcast_arrays(*(found[places[each]] if each in places else UNKNOWN for each in columns))

        with suppress(NotPlain):
            leaves = pages.leaves(self._roots[table])
            size = max(BATCH_BYTES // pages.size, 1)
            batches = [leaves[start : start + size] for start in range(0, len(leaves), size)]
            return _read_batches(table, batch, batches, np.empty((len(columns), count), np.int64))
        return None

    def _from_queries(self, table: str, columns: Sequence[str], where: str) -> _Values:
        """SQLite joins each column into one string for numpy to parse. That makes no Python object for a value."""
        found = np.empty((len(columns), self._count(table)), np.int64)
        if not found.size:
            return found
        (first,), (last,) = self.rows(table, "min(rowid)") + self.rows(table, "max(rowid)")
        size = max(BATCH_ROWS, (last - first) // _MOST_BATCHES)
        joined = ", ".join(f"cast(group_concat(cast({column} as integer)) as blob)" for column in columns)
        query = self._query(table, f"count(*), {joined}", f"rowid between ? and ? and ({where})")

        def batch(start: int) -> Sequence[_Values]:
            ((count, *texts),) = self._fetch(query, start, min(start + size - 1, last))
            values = [np.fromstring(text or b"", np.int64, sep=",") for text in texts]
            if any(len(column) != count for column in values):
                raise ValueError(f"{table} lacks some values")
            return values

        return _read_batches(table, batch, range(first, last + 1, size), found)

    def _count(self, table: str) -> int:
        ((count,),) = self.rows(table, "count(*)") or [(0,)]
        return int(count)

    def _query(self, table: str, columns: str, where: str) -> str:
        present = {row[1] for row in self._fetch(f"pragma table_info({table})")}
        query = f"select {columns} from {table}"
        return _OPTIONAL.sub(
            lambda found: f"coalesce({found[1]}, {UNKNOWN})" if found[1] in present else f"({UNKNOWN})",
            f"{query} where {where}" if where else query,
        )

    def _fetch(self, query: str, *values: int) -> list[Any]:
        with closing(sqlite3.connect(self._uri, uri=True)) as db:
            db.text_factory = lambda data: data.decode(errors="replace")
            return db.execute(query, values).fetchall()


def _read_batches(table: str, read: Callable[[_T], Sequence[_Values]], batches: Sequence[_T], out: _Values) -> _Values:
    """Read the batches in parallel into `out`, and give the part of it that they filled."""
    filled, label = 0, table.rpartition("KIND_")[2].lower()
    with ThreadPoolExecutor(_THREADS) as pool, Progress(f"reading {label} rows", "batches") as progress:
        try:
            results = pool.map(read, batches)
        except RuntimeError:
            raise StepsightError(
                "no thread could be started to read it: there is not enough memory, or too many are running."
            ) from None
        for done, values in enumerate(results, 1):
            np.stack(values, out=out[:, filled : filled + len(values[0])])
            filled += len(values[0])
            progress.update(done, len(batches))
    return out[:, :filled]
