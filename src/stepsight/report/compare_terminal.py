"""A comparison as one screen of plain text."""

from __future__ import annotations

import textwrap

from stepsight.report import compare_view as view
from stepsight.summary.comparison import Comparison
from stepsight.summary.formats import clip, printable

WIDTH, HEIGHT = 100, 40
_NAME = 42
_MOST_ROWS = 6


def render_text(comparison: Comparison) -> str:
    head = _wrap(view.verdict(comparison)[0])
    if gate := view.gate(comparison):
        head += _wrap(gate[0])
    head.append("")
    for label, side in (("before", comparison.before), ("after", comparison.after)):
        facts = clip(view.describe(side), 55)
        room = WIDTH - len(facts) - 13
        path = side.path if len(side.path) <= room else "..." + side.path[3 - room :]
        head.append(f"  {label:<8}{path} ({facts})")
    head += [line for caution in comparison.cautions for line in _wrap(caution, "  ! ")]
    foot = [line for note in comparison.notes for line in _wrap(note, "  - ")]
    if foot:
        foot.insert(0, "")
    tables = [make(comparison) for make in (view.findings, view.figures, view.breakdown, view.phases, view.kernels)]
    for most in range(_MOST_ROWS, 0, -1):
        body = [line for table in tables if table.rows for line in _table(table, most)]
        lines = head + body + foot
        if len(lines) <= HEIGHT:
            break
    return "\n".join(printable(line).rstrip() for line in lines)


def _wrap(text: str, bullet: str = "") -> list[str]:
    indent = " " * len(bullet)
    return textwrap.wrap(text, WIDTH, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False)


def _table(table: view.Table, most: int) -> list[str]:
    changed = table.notable
    if not changed:
        return ["", f"  {table.title}: {table.quiet}"]
    title = f"{table.title} ({most} of {len(changed)})" if len(changed) > most else table.title
    return ["", _line(title, table.header), *(_line(f"  {row.name}", row.cells) for row in changed[:most])]


def _line(name: str, cells: list[str]) -> str:
    *figures, word = cells
    return f"  {clip(name, _NAME):<{_NAME}}{''.join(f' {cell:>10}' for cell in figures)}  {word}"
