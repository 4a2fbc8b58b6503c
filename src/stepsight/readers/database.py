"""An nsys export as a source of rows and columns. Any table, and many columns, can be missing from one."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepsight.progress import Progress
from stepsight.readers.tables import UNKNOWN

BATCH_ROWS = 100_000
_MOST_BATCHES = 2000
_THREADS = 2  # More would take cores from a job that is still running.


class Database:
    """In a query, a {column} in braces reads as UNKNOWN where it is absent or NULL. An absent table has no rows."""

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"  # Takes no lock, and writes no file beside it.
        self.tables = {name for (name,) in self._fetch("select name from sqlite_master where type = 'table'")}

    def rows(self, table: str, columns: str, where: str = "") -> list[Any]:
        return self._fetch(self._query(table, columns, where)) if table in self.tables else []

    def integers(self, table: str, columns: Sequence[str], where: str = "1") -> NDArray[np.int64]:
        """One row of the result for each column.

        SQLite joins each column into one string for numpy to parse. That makes no Python object for a value, and
        frees the GIL.
        """
        ((most,),) = self.rows(table, "count(*)") or [(0,)]
        found = np.empty((len(columns), most), np.int64)
        if not most:
            return found
        (first,), (last,) = self.rows(table, "min(rowid)") + self.rows(table, "max(rowid)")
        size = max(BATCH_ROWS, (last - first) // _MOST_BATCHES)
        joined = ", ".join(f"cast(group_concat(cast({column} as integer)) as blob)" for column in columns)
        query = self._query(table, f"count(*), {joined}", f"rowid between ? and ? and ({where})")

        def batch(start: int) -> list[NDArray[np.int64]]:
            ((count, *texts),) = self._fetch(query, start, min(start + size - 1, last))
            values = [np.fromstring(text or b"", np.int64, sep=",") for text in texts]
            if any(len(column) != count for column in values):
                raise ValueError(f"{table} lacks some values")
            return values

        starts, filled, label = range(first, last + 1, size), 0, table.rpartition("KIND_")[2].lower()
        with ThreadPoolExecutor(_THREADS) as pool, Progress(f"reading {label} rows", "batches") as progress:
            for done, values in enumerate(pool.map(batch, starts), 1):
                np.stack(values, out=found[:, filled : (filled := filled + len(values[0]))])
                progress.update(done, len(starts))
        return found[:, :filled]

    def _query(self, table: str, columns: str, where: str) -> str:
        present = {row[1] for row in self._fetch(f"pragma table_info({table})")}
        return re.sub(
            r"\{(\w+)\}",
            lambda found: f"coalesce({found[1]}, {UNKNOWN})" if found[1] in present else f"({UNKNOWN})",
            f"select {columns} from {table} {where and 'where'} {where}",
        )

    def _fetch(self, query: str, *values: int) -> list[Any]:
        with closing(sqlite3.connect(self._uri, uri=True)) as db:
            db.text_factory = lambda data: data.decode(errors="replace")
            return db.execute(query, values).fetchall()
