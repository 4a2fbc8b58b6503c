"""Finds ncu's table among its messages and the program's output, and turns two irregular layouts into plain rows."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from stepsight.errors import StepsightError
from stepsight.readers.ncu.log import MESSAGE

NAME_COLUMNS = ("original demangled name", "demangled name", "kernel name", "function name")

_MAX_MESSAGES = 1000
_MAX_LINES_IN_A_CELL = 100
_COULD_BE_HEADER = re.compile(r"(?i)(kernel|demangled|function) name|^[\W_]*ID\W+\d")


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_header: bool


class Rows:
    """The rows from the first header on, stripped of spaces. `messages` and `cut_short` fill as they are read."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.messages: list[str] = []
        self.cut_short = False
        self._lines = enumerate(lines, 1)

    def __iter__(self) -> Iterator[Row]:
        delimiter = None
        for number, line in self._lines:
            if MESSAGE.match(line.lstrip('" ')):
                if len(self.messages) < _MAX_MESSAGES and ("==PROF== Profiling" not in line or "==ERROR==" in line):
                    self.messages.append(line.strip().rstrip('",;\t'))
            elif _COULD_BE_HEADER.search(line) and (header := _header(line)):
                delimiter, cells = header
                yield Row(number, cells, is_header=True)
            elif delimiter is not None and (record := self._whole_record(line, delimiter)):
                cells = _split(record, delimiter)
                if not cells and len(record) > csv.field_size_limit() and _starts_a_row(record, delimiter):
                    raise StepsightError(
                        f"line {number} has a cell that is too long, at over {csv.field_size_limit():,} characters. "
                        "Give the .ncu-rep, or export it with `--print-kernel-base function`."
                    )
                if any(cells):
                    yield Row(number, cells, is_header=False)

    def _whole_record(self, line: str, delimiter: str) -> str | None:
        """A cell may hold line breaks. A stray quote in the program's output must not swallow the rows after it."""
        if line.count('"') % 2 == 0:
            return line
        if not _starts_a_row(line, delimiter):
            if line.startswith('"') and not line.endswith("\n"):
                self.cut_short = True
            return None
        for _, more in islice(self._lines, _MAX_LINES_IN_A_CELL):
            line += more
            if line.count('"') % 2 == 0:
                return line
        self.cut_short = True
        return None


def is_transposed(header: list[str]) -> bool:
    """The GUI can export one column for each launch."""
    cells = [cell for cell in header if cell]
    return len(cells) > 1 and cells[0].lower() == "id" and all(cell.isdecimal() for cell in cells[1:])


def _starts_a_row(line: str, delimiter: str) -> bool:
    return bool(re.match(rf'\W*\d+"? *{delimiter}', line))


def _header(line: str) -> tuple[str, list[str]] | None:
    for delimiter in ",;\t":
        cells = _split(line, delimiter)
        names = {cell.lower() for cell in cells}
        if is_transposed(cells) or (names & {"id", "invocations"} and names.intersection(NAME_COLUMNS)):
            return delimiter, cells
    return None


def _split(record: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([record], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:  # Binary output, or a cell far longer than any that ncu writes.
        return []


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
