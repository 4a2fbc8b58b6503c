"""The summary as a self-contained page."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stepsight.report import counters, findings, memory, ranks, tables, view
from stepsight.report.kernel_table import kernel_table
from stepsight.report.layers import layer_tree
from stepsight.report.operators import operator_table
from stepsight.report.phases import phase_table
from stepsight.report.roofline import roofline
from stepsight.report.timeline import picture
from stepsight.summary import Summary, formats
from stepsight.summary.fixes import split_fix

if TYPE_CHECKING:
    import jinja2

MAX_BYTES = 1_900_000
_FOLDER = Path(__file__).parent


class _Limits(NamedTuple):
    """How much of a summary a page shows."""

    kernels: int
    model: int  # Operators, and folded layers.
    rows: int  # Of any other list.
    text: int  # Characters of a name or a sentence.
    label: int  # Characters of a name in the timeline. At 0 there is no timeline.


# The first that keeps the page under MAX_BYTES is used. The last does so whatever the summary holds.
_LIMITS = (
    _Limits(kernels=1000, model=300, rows=200, text=4000, label=100),
    _Limits(kernels=400, model=150, rows=100, text=1000, label=100),
    _Limits(kernels=100, model=60, rows=30, text=600, label=40),
    _Limits(kernels=30, model=20, rows=12, text=400, label=10),
    _Limits(kernels=30, model=8, rows=8, text=200, label=0),
)
_IN_NOTEBOOK = _Limits(kernels=100, model=100, rows=30, text=2000, label=100)


def render_html(summary: Summary, standalone: bool) -> str:
    """A whole document, or a fragment for a notebook."""
    for limits in _LIMITS if standalone else (_IN_NOTEBOOK, *_LIMITS[2:]):
        page = _render(summary, standalone, limits)
        if len(page.encode(errors="replace")) <= MAX_BYTES:
            break
    return page


def _render(summary: Summary, standalone: bool, limits: _Limits) -> str:
    return _template().render(
        standalone=standalone,
        summary=summary,
        limits=limits,
        shortened=standalone and limits != _LIMITS[0],
        timeline=picture(summary, limits.label) if limits.label else None,
        kernels=kernel_table(summary, limits.kernels),
        layers=layer_tree(summary, limits.model),
        operators=operator_table(summary, limits.model),
        roofline=roofline(summary, limits.model),
        phases=phase_table(summary, limits.rows),
    )


@cache
def _template() -> jinja2.Template:
    import jinja2
    from markupsafe import Markup

    @jinja2.pass_context
    def shorten(context: Any, value: object) -> object:
        """Every value that the page shows passes through here."""
        plain = isinstance(value, str) and not isinstance(value, Markup)
        return formats.clip(str(value), context["limits"].text) if plain else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=shorten,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        counters=counters, findings=findings, formats=formats, memory=memory, ranks=ranks, tables=tables, view=view
    )
    environment.globals["split_fix"] = split_fix
    environment.globals["asset"] = lambda name: Markup((_FOLDER / name).read_text("utf-8"))
    return environment.get_template("page.html.j2")
