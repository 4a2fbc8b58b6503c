"""What `stepsight.compare` returns, and its layout as one screen of text and as a self-contained page."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from stepsight.report import compare_view as view
from stepsight.report.html import template
from stepsight.summary import comparison as stored
from stepsight.summary.formats import as_ms, clip, printable

WIDTH, HEIGHT = 100, 40
_NAME_WIDTH = 42
_MOST_IN_TEXT = 6
_MOST_ON_A_PAGE = 200
_MOST_IN_A_NOTEBOOK = 20


class Comparison(stored.Comparison):
    """What changed between two runs. It prints as one screen of text, and a notebook shows it as a page."""

    def to_html(self) -> str:
        return _render_html(self, standalone=True)

    def __repr__(self) -> str:
        return _render_text(self)

    def _repr_html_(self) -> str:
        return _render_html(self, standalone=False)


def _render_text(comparison: Comparison) -> str:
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
    for most in range(_MOST_IN_TEXT, 0, -1):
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
    return f"  {clip(name, _NAME_WIDTH):<{_NAME_WIDTH}}{''.join(f' {cell:>10}' for cell in figures)}  {word}"


class _Mark(NamedTuple):
    """A piece of a bar, or a dot on it."""

    pct: float
    label: str
    kind: str = ""


class _Bar(NamedTuple):
    """One run's step as a bar, with a dot for each single step."""

    total: str
    parts: list[_Mark]
    dots: list[_Mark]


def _render_html(comparison: Comparison, standalone: bool) -> str:
    """A whole document, or a fragment for a notebook. It has no script."""
    return template("compare.html.j2").render(
        standalone=standalone,
        comparison=comparison,
        compare_view=view,
        bars=_bars(comparison),
        most=_MOST_ON_A_PAGE if standalone else _MOST_IN_A_NOTEBOOK,
    )


def _bars(comparison: Comparison) -> list[_Bar]:
    """Both runs on one scale: the parts of the GPU's time where those are known, with a dot for each step."""
    change = comparison.headline
    if change is None:
        return []
    sides = {"before": (comparison.before, change.before_ms), "after": (comparison.after, change.after_ms)}
    unprofiled = comparison.basis == "unprofiled_step"  # The parts and the dots are of the profiled steps.
    steps = {name: [] if unprofiled else side.step_ms for name, (side, _) in sides.items()}
    longest = max(change.before_ms, change.after_ms, *steps["before"], *steps["after"]) or 1
    bars = []
    for name, (_, total) in sides.items():
        times = {row.name: getattr(row, name) or 0 for row in comparison.breakdown if not unprofiled}
        parts = [
            _Mark(
                100 * time / sum(times.values()) * total / longest,
                view.LABELS[path],
                path.removeprefix("breakdown.").removesuffix("_ms"),
            )
            for path, time in times.items()
            if time > 0
        ]
        dots = [_Mark(100 * time / longest, as_ms(time)) for time in steps[name]]
        bars.append(_Bar(as_ms(total), parts or [_Mark(100 * total / longest, "", "range")], dots))
    return bars
