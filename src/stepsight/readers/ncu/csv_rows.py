"""Finding ncu's table in a file that also holds its messages and the program's output."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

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
                if any(cells):
                    yield Row(number, cells, is_header=False)

    def _whole_record(self, line: str, delimiter: str) -> str | None:
        """A cell may hold line breaks. A stray quote in the program's output must not swallow the rows after it."""
        if line.count('"') % 2 == 0:
            return line
        if not re.match(rf'\W*\d+"? *{delimiter}', line):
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
