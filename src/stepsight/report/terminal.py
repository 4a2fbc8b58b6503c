"""The summary as plain text."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from stepsight.report import view

if TYPE_CHECKING:
    from stepsight.summary import Summary

_WIDTH = 100
_MIN_NAME, _MAX_NAME = 30, 60


def render_text(summary: Summary) -> str:
    lines = [view.title(summary), ""]
    lines += [f"  {row.label:<17}{row.value:>11}   {row.detail}" for row in view.headlines(summary)]
    for table in view.tables(summary, max_phases=10, max_kernels=5):
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widths[0] = min(widths[0], _MAX_NAME, max(_WIDTH - 2 - sum(width + 3 for width in widths[1:]), _MIN_NAME))
        lines.append("")
        for name, *figures in rows:
            cells = (cell.rjust(width) for cell, width in zip(figures, widths[1:], strict=True))
            lines.append("  " + "   ".join([_fit(name, widths[0]), *cells]))
    if summary.notes:
        lines.append("")
    for note in summary.notes:
        lines += textwrap.wrap(note, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(_printable(line).rstrip() for line in lines)


def _fit(name: str, width: int) -> str:
    return name.ljust(width) if len(name) <= width else name[: width - 3] + "..."


def _printable(line: str) -> str:
    """Keep escape sequences in a range's or kernel's name from driving the terminal."""
    return "".join(character if character.isprintable() else "?" for character in line)
