"""Bringing the two irregular layouts into ordinary rows under their header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from stepsight.readers.ncu.csv_rows import Row, is_transposed


def untransposed(rows: Iterable[Row]) -> Iterator[Row]:
    """Turn transposed tables into ordinary ones."""
    held: list[Row] = []

    def turned() -> Iterator[Row]:
        columns = [column for column in zip_longest(*(row.cells for row in held), fillvalue="") if column[0]]
        yield from (Row(held[0].line, list(column), is_header=index == 0) for index, column in enumerate(columns))
        held.clear()

    for row in rows:
        if row.is_header:
            yield from turned()
        if held or (row.is_header and is_transposed(row.cells)):
            held.append(row)
        else:
            yield row
    yield from turned()


def realigned(rows: Iterable[Row]) -> Iterator[Row]:
    """Realign a per-kernel summary.

    For a metric that the chip lacks, ncu writes the cells that name the kernel and then no others. The next row's
    cells fill the line, and the rest of the section stays shifted.
    """
    width = before_metric = 0
    waiting: list[str] = []
    for row in rows:
        if row.is_header:
            columns = [cell.lower() for cell in row.cells]
            is_summary = columns[0] == "process id" and {"invocations", "section name", "metric name"} <= set(columns)
            width, before_metric = (len(columns), columns.index("metric name")) if is_summary else (0, 0)
            waiting = []
        if row.is_header or not width or not (waiting or row.cells[0].isdecimal()):
            yield row
            continue
        waiting += row.cells
        while len(waiting) >= width:
            if waiting[before_metric : before_metric + 2] == waiting[:2]:
                del waiting[:before_metric]
            else:
                yield Row(row.line, waiting[:width], is_header=False)
                del waiting[:width]
        if len(row.cells) < width or not any(waiting):  # The section ends here.
            waiting = []
