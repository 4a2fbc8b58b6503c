"""The summary as plain text, on one screen."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from stepsight.report import findings, tables, view
from stepsight.report.phases import phase_table
from stepsight.summary import Summary
from stepsight.summary.formats import clip, printable

WIDTH, HEIGHT = 100, 45
_MIN_NAME, _MAX_NAME = 30, 60
_MAX_PARAGRAPH = 1000
_NO_BREAK = "\N{NO-BREAK SPACE}"  # Keeps words on one line.


class _Detail(NamedTuple):
    """How many findings and rows the text shows."""

    explained: int  # Findings with their evidence.
    fixed: int  # Findings with their fix.
    phases: int
    kernels: int
    advice: int


# The first that fits the screen is used. Notes are never dropped, since they say which figures to distrust.
_DETAILS = (
    _Detail(explained=3, fixed=3, phases=10, kernels=5, advice=3),
    _Detail(explained=2, fixed=3, phases=6, kernels=5, advice=3),
    _Detail(explained=1, fixed=3, phases=5, kernels=3, advice=2),
    _Detail(explained=1, fixed=2, phases=5, kernels=3, advice=0),
    _Detail(explained=1, fixed=1, phases=5, kernels=3, advice=0),
    _Detail(explained=1, fixed=1, phases=3, kernels=2, advice=0),
)


def render_text(summary: Summary) -> str:
    for detail in _DETAILS:
        lines = _lines(summary, detail)
        if len(lines) <= HEIGHT:
            break
    return "\n".join(printable(line).rstrip() for line in lines)


def _lines(summary: Summary, detail: _Detail) -> list[str]:
    blocks = [
        _wrap(view.title(summary), "", "  "),
        _wrap(view.verdict(summary), "  ", "  "),
        _findings(summary, detail),
        _headlines(summary),
        _table(tables.ranks(summary, detail.phases)) + _wrap(tables.missing_ranks(summary), "  ", "  "),
        _table(tables.handlers(summary, detail.phases)),
        _table(phase_table(summary, detail.phases)),
        _table(tables.copies(summary)),
        _table(tables.kernels(summary, detail.kernels)),
        _table(tables.measured(summary, detail.kernels)),
        _table(tables.advice(summary, detail.advice)),
        [line for note in summary.notes for line in _wrap(note, "  - ", "    ")],
    ]
    return [line for block in blocks if block for line in ("", *block)][1:]


def _findings(summary: Summary, detail: _Detail) -> list[str]:
    lines = []
    for index, finding in enumerate(summary.findings or ()):
        gain = findings.gain_and_share(summary, finding)
        head = clip(f"  {index + 1}. {findings.title(finding)}", WIDTH - len(gain) - 3)
        lines.append(f"{head} ({gain})" if gain else head)
        if index < detail.explained:
            lines += _wrap(finding.message, "     ", "     ")
        if index < detail.fixed:
            lines += _wrap(finding.fix, "     Fix: ", "     ")
    return lines


def _headlines(summary: Summary) -> list[str]:
    lines = []
    for row in view.headlines(summary):
        head = f"  {row.label:<17}{row.value:>11}   "
        lines += _wrap(row.detail, head, " " * len(head)) or [head]
    shares = [
        f"{part.whole_pct}% {part.name}".replace(" ", _NO_BREAK) for part in view.parts(summary) if part.whole_pct
    ]
    if shares and (overhead := view.overhead_part(summary)) and overhead.whole_pct:
        shares.append(f"and {overhead.whole_pct}% on top as {overhead.name}".replace(" ", _NO_BREAK))
    split = _wrap(", ".join(shares), f"  {'time on the GPU':<17}", " " * 19)
    return lines + [line.replace(_NO_BREAK, " ") for line in split]


def _table(table: tables.Table) -> list[str]:
    if not table.rows:
        return []
    name, *figures = table.header
    if table.more:
        name += f" ({table.more} more not shown)"
    rows = [[name, *figures], *table.rows, *table.footer]
    widths = [min(max(map(len, column)), _MAX_NAME) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(WIDTH - 2 - sum(width + 3 for width in widths[1:]), _MIN_NAME))
    lines = []
    for row in rows:
        first, *others = (clip(cell, width) for cell, width in zip(row, widths, strict=True))
        lines.append("  " + "   ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))
    return lines


def _wrap(text: str, first: str, later: str) -> list[str]:
    text = clip(text, _MAX_PARAGRAPH)
    return textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
