"""A counters file's lines: what each was meant to say, and whether dcgm-exporter can read it.

The exporter uses Go's encoding/csv with its defaults, wants three cells a row, and trims only spaces. Newer ones skip
a line whose first byte is #. Older ones read it as a row first, so it too needs three cells and no loose quote.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

_CELL = r'(?:"(?:[^"]|"")*"|[^",]*)'
_STRICT_ROW = re.compile(rf"{_CELL}(?:,{_CELL})*")
_FIRST_SEPARATOR = re.compile(r"""dcgm_\w*[^\w,;\t|\r\n]*(?:\t+(?=[,;]))?([,;\t|])""", re.I)
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
_BOM = "\ufeff"

Severity = Literal["fault", "warning"]  # A warning is for what today's exporters take, or what can't be judged.


class Problem(NamedTuple):
    """Something wrong with a line of the file, or with no line something missing from it."""

    line: int | None
    severity: Severity
    message: str


@dataclass
class Line:
    """A row of name, type and help, or a comment, whose first cell starts with #."""

    number: int | None
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")

    @property
    def name(self) -> str:
        return self.cells[0].lstrip("# ")

    def __str__(self) -> str:
        """In the form that old and new exporters both take."""
        cells = self.cells
        if self.is_comment:
            cells = [cell.strip() for cell in ",".join(filter(None, cells)).replace('"', "'").split(",")]
        first, second, *rest = [*cells, "", ""]
        third = ", ".join(filter(None, rest))
        if re.search('[,"]', third):
            third = '"{}"'.format(third.replace('"', '""'))  # A quote must come right after the comma.
        elif third:
            third = f" {third}"
        return f"{first}, {second},{third}" if second else f"{first},,{third}"


def read_lines(text: str, problems: list[Problem]) -> Iterator[Line]:
    """The comments, and the rows that name a field. What is wrong with their form is added to `problems`."""
    if text.startswith(_BOM):
        message = "The file starts with a byte-order mark, which the exporter reads as text."
        problems.append(Problem(1, "fault", message))
    if "\r" in text.replace("\r\n", "").rstrip("\r"):
        problems.append(Problem(1, "fault", "Lines end in a bare carriage return, which the exporter doesn't take."))
    usual = Counter(_FIRST_SEPARATOR.findall(text) or ",").most_common(1)[0][0]
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix(_BOM)), 1):
        if not raw:
            continue
        separator = found[1] if (found := _FIRST_SEPARATOR.search(raw)) else usual
        cells, fault = _interpret(raw, separator)
        if fault:
            problems.append(Problem(number, "fault", fault))
        elif raw.startswith("#") and not (_STRICT_ROW.fullmatch(raw) and len(_strict_cells(raw)) == 3):
            old = "Old exporters refuse a comment that has a quote, or not exactly two commas."
            problems.append(Problem(number, "warning", old))
        if cells:
            yield Line(number, cells)


def _interpret(raw: str, separator: str) -> tuple[list[str], str | None]:
    """The cells worth keeping, and why the exporter would refuse the line."""
    if not (cells := _cells(raw, separator)):
        return [], "The line looks empty but holds spaces or separators, so the exporter reads it as a row."
    if cells[0].startswith("#"):
        return cells, None if raw.startswith("#") else "The # of a comment must be the line's first character."
    names = [cell for cell in cells if re.fullmatch(r"(# ?)?dcgm_\w+", cell, re.I)]
    types = [cell for cell in cells if cell.lower() in ("gauge", "counter", "label")]
    if names and types and cells[:2] != [names[0], types[0]]:
        rest = [cell for cell in cells if cell not in (names[0], types[0])]
        return [names[0], types[0], *rest], "The cells must come in the order field, type, help."
    if not types and not re.match(r"\W*dcgm_", cells[0], re.I):
        return [], "The line names no DCGM field. The exporter takes no title or header: remove it, or start it with #."
    return cells, _row_fault(raw, separator)


def _cells(raw: str, separator: str) -> list[str]:
    """As a person would read them, without the empty ones at either end."""
    cells = next(csv.reader([raw], delimiter=separator, skipinitialspace=True))
    if len(cells) - cells.count("") == 1 and re.search(r"[,;\t]", whole := "".join(cells).strip()) and '"' in raw:
        cells = next(csv.reader([whole], skipinitialspace=True))  # A spreadsheet held the whole line in one cell.
    cells = [" ".join(cell.replace("\ufffd", "?").replace(_BOM, "").split()) for cell in cells]
    filled = [at for at, cell in enumerate(cells) if cell.strip(",;")]
    cells = cells[filled[0] : filled[-1] + 1] if filled else []
    if len(cells) == 1 and re.match(r"dcgm_\w+ ", cells[0], re.I):
        return cells[0].split(" ", 2)
    return cells


def _strict_cells(raw: str) -> list[str]:
    return [cell.strip(" ") for cell in next(csv.reader([raw]))]


def _row_fault(raw: str, separator: str) -> str | None:
    if separator != ",":
        return f"The cells are separated by {_SEPARATORS[separator]}. The exporter takes only commas."
    if not _STRICT_ROW.fullmatch(raw):
        return "A quote is out of place. It must enclose a whole cell, with no space before or after it."
    if len(cells := _strict_cells(raw)) != 3:
        advice = " Quote a help text that holds a comma." if cells[0] and any(cells[3:]) else ""
        return f"The exporter wants 3 cells (field, type, help), and the line has {len(cells)}.{advice}"
    if not cells[0]:
        return "The first cell is empty, where the exporter wants the field's name."
    if any(cell != cell.strip().replace(_BOM, "") for cell in cells[:2]):
        return "A tab or an invisible character stands beside the field or its type. The exporter trims only spaces."
    if "\ufffd" in raw:
        return "The line is not UTF-8, which Prometheus requires of a help text."
    return None
