"""The summary as plain text, on one screen."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from stepsight.report import findings, memory, ranks, tables, view
from stepsight.report.layers import top_layers
from stepsight.report.operators import top_operators
from stepsight.report.phases import phase_table
from stepsight.summary import Summary
from stepsight.summary.fixes import split_fix
from stepsight.summary.formats import as_size, clip, printable

WIDTH, HEIGHT = 100, 50
_MIN_NAME, _MAX_NAME = 30, 60
_MAX_PARAGRAPH = 1000
_CODE_INDENT = " " * 7
_NO_BREAK = "\N{NO-BREAK SPACE}"  # Keeps words on one line.


class _Detail(NamedTuple):
    """How many findings and rows the text shows."""

    explained: int  # Findings with their evidence.
    fixed: int  # Findings with their fix.
    phases: int
    rows: int  # Of layers, operators and kernels.
    advice: int
    copies: bool
    mfu_in_words: bool = True
    phase_table: bool = True


# The first that fits the screen is used. Notes are never dropped, since they say which figures to distrust.
_DETAILS = (
    _Detail(explained=3, fixed=3, phases=10, rows=5, advice=3, copies=True),
    _Detail(explained=2, fixed=3, phases=6, rows=5, advice=3, copies=True),
    _Detail(explained=2, fixed=3, phases=6, rows=4, advice=3, copies=False),
    _Detail(explained=1, fixed=3, phases=5, rows=3, advice=2, copies=False),
    _Detail(explained=1, fixed=2, phases=5, rows=3, advice=0, copies=False),
    _Detail(explained=1, fixed=1, phases=5, rows=3, advice=0, copies=False),
    _Detail(explained=1, fixed=1, phases=3, rows=2, advice=0, copies=False),
)
# The first fix's lines to paste are always shown, and these give way to them.
_ROOM_FOR_CODE = (
    _DETAILS[-1]._replace(mfu_in_words=False),
    _DETAILS[-1]._replace(mfu_in_words=False, phase_table=False),
)


def render_text(summary: Summary) -> str:
    has_code = bool(summary.findings and split_fix(summary.findings[0].fix).code)
    for detail in _DETAILS + _ROOM_FOR_CODE if has_code else _DETAILS:
        lines = _lines(summary, detail)
        if len(lines) <= HEIGHT:
            break
    return "\n".join(printable(line).rstrip() for line in lines)


def _lines(summary: Summary, detail: _Detail) -> list[str]:
    mfu_in_words = _wrap(summary.compute.verdict or "", "  ", "  ") if detail.mfu_in_words else []
    blocks = [
        _wrap(view.title(summary), "", "  "),
        _wrap(view.verdict(summary), "  ", "  "),
        _headlines(summary) + _splits(summary) + mfu_in_words,
        _findings(summary, detail),
        _table(ranks.rank_table(summary, detail.phases)) + _wrap(ranks.missing_ranks(summary), "  ", "  "),
        _table(tables.handlers(summary, detail.phases)),
        _table(phase_table(summary, detail.phases)) if detail.phase_table else [],
        _table(top_layers(summary, detail.rows)),
        _table(top_operators(summary, detail.rows)) or _table(tables.kernels(summary, detail.rows)),
        _table(tables.copies(summary)) if detail.copies else [],
        _table(tables.measured(summary, detail.rows)),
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
        if line := finding.evidence.get("line"):  # Whole, and even where there is no room for the message.
            lines.append(f"     Line: {clip(str(line), _MAX_PARAGRAPH)}")
        if index < detail.explained:
            lines += _wrap(finding.message, "     ", "     ")
        if index < detail.fixed:
            lines += _fix(finding.fix)
    sections = ", ".join(findings.manual_section(finding.id) for finding in summary.findings or ())
    return lines + _wrap(sections, "  Manual: ", " " * 10)


def _fix(fix: str) -> list[str]:
    """Code is never wrapped or clipped, so that it can be pasted."""
    prose, code = split_fix(fix)
    return _wrap(prose, "     Fix: ", "     ") + [_CODE_INDENT + line for line in code.splitlines()]


def _headlines(summary: Summary) -> list[str]:
    lines = []
    for row in view.headlines(summary):
        head = f"  {row.label:<17}{row.value:>11}   "
        lines += _wrap(row.detail, head, " " * len(head)) or [head]
    return lines


def _splits(summary: Summary) -> list[str]:
    """The parts of the memory, of the GPU's time and of the kernels' time."""
    sizes = [f"{as_size(size)} {name}" for name, size in memory.parts(summary.memory).items()]
    shares = [f"{part.whole_pct}% {part.name}" for part in view.parts(summary) if part.whole_pct]
    if shares and (overhead := view.overhead_part(summary)) and overhead.whole_pct:
        shares.append(f"and {overhead.whole_pct}% on top as {overhead.name}")
    categories = [f"{part.whole_pct}% {part.name}" for part in view.categories(summary) if part.whole_pct]
    whole = "of the step" if summary.unit == "step" else "of the window"
    return _list("in memory", sizes) + _list(whole, shares) + _list(f"of {view.clock(summary)}", categories)


def _list(label: str, items: list[str]) -> list[str]:
    """Lines that break only between the items."""
    text = ", ".join(item.replace(" ", _NO_BREAK) for item in items)
    return [line.replace(_NO_BREAK, " ") for line in _wrap(text, f"  {label:<17}", " " * 19)]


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
