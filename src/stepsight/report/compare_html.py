"""A comparison as a self-contained page, with no script."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from stepsight.report import compare_model
from stepsight.report import compare_view as view
from stepsight.summary.comparison import Comparison
from stepsight.summary.fixes import split_fix
from stepsight.summary.formats import as_ms, clip

_MOST_ROWS = 200
_MOST_IN_A_NOTEBOOK = 20


class _Mark(NamedTuple):
    """A piece of a bar, or a dot on it."""

    pct: float
    label: str
    kind: str = ""


class _Bar(NamedTuple):
    """One run's step as a bar, with a dot for each single step."""

    side: str
    total: str
    parts: list[_Mark]
    dots: list[_Mark]


def render_html(comparison: Comparison, standalone: bool) -> str:
    """A whole document, or a fragment for a notebook."""
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.get_template("compare.html.j2").render(
        standalone=standalone,
        comparison=comparison,
        view=view,
        model=compare_model,
        clip=clip,
        split_fix=split_fix,
        bars=_bars(comparison),
        most=_MOST_ROWS if standalone else _MOST_IN_A_NOTEBOOK,
    )


def _bars(comparison: Comparison) -> list[_Bar]:
    """Both runs on one scale: the parts of the GPU's time where those are known, with a dot for each step."""
    change = comparison.headline
    if change is None:
        return []
    sides = {"before": (comparison.before, change.before_ms), "after": (comparison.after, change.after_ms)}
    steps = {name: side.step_ms for name, (side, _) in sides.items()}
    of_step = [row for row in comparison.breakdown if row.name != "breakdown.profiler_ms"]
    longest = max(change.before_ms, change.after_ms, *steps["before"], *steps["after"]) or 1
    bars = []
    for name, (_, total) in sides.items():
        times = {row.name: max(getattr(row, name) or 0, 0) for row in of_step}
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
        bars.append(_Bar(name, as_ms(total), parts or [_Mark(100 * total / longest, "", "range")], dots))
    return bars
