"""The summary as plain text, on one screen."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from stepsight.report import findings, tables, view
from stepsight.summary import Summary
from stepsight.summary.formats import clip, printable

WIDTH, HEIGHT = 100, 45
_MIN_NAME, _MAX_NAME = 30, 60
_MAX_PARAGRAPH = 1000
_GLUE = "\N{NO-BREAK SPACE}"  # Keeps words on one line.


class _Detail(NamedTuple):
    explained: int  # Findings with their evidence.
    fixed: int  # Findings with their fix.
    phases: int
    kernels: int
    advice: int


# The first that fits the screen is used. Notes are never dropped, since they say which figures to distrust.
_DETAILS = (
    _Detail(3, 3, 10, 5, 3),
    _Detail(2, 3, 6, 5, 3),
    _Detail(1, 3, 5, 3, 2),
    _Detail(1, 2, 5, 3, 0),
    _Detail(1, 1, 5, 3, 0),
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
        _table(tables.phases(summary, detail.phases)),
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
        gain = ", ".join(filter(None, (findings.gain(summary, finding), findings.share(summary, finding))))
        head = f"  {index + 1}. {findings.title(finding)}"
        lines.append(clip(head, WIDTH - len(gain) - 3) + (gain and f" ({gain})"))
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
    shares = [f"{part.pct:.0f}% {part.name}".replace(" ", _GLUE) for part in view.parts(summary) if part.pct >= 0.5]
    split = _wrap(", ".join(shares), f"  {'time on the GPU':<17}", " " * 19)
    return lines + [line.replace(_GLUE, " ") for line in split]


def _table(table: tables.Table) -> list[str]:
    if not table.rows:
        return []
    name, *figures = table.header
    rows = [[name + f" ({table.more} more not shown)" * bool(table.more), *figures], *table.rows]
    widths = [min(max(map(len, column)), _MAX_NAME) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(WIDTH - 2 - sum(width + 3 for width in widths[1:]), _MIN_NAME))
    aligned = [str.ljust] + [str.rjust] * len(figures)
    return [
        "  "
        + "   ".join(align(clip(cell, width), width) for cell, width, align in zip(row, widths, aligned, strict=True))
        for row in rows
    ]


def _wrap(text: str, first: str, later: str) -> list[str]:
    text = clip(text, _MAX_PARAGRAPH)
    return textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
