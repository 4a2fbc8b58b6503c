"""The summary as a self-contained page."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from stepsight.report import counters, view

if TYPE_CHECKING:
    from stepsight.summary import Summary


def render_html(summary: Summary, standalone: bool) -> str:
    """A whole document, or a fragment for a notebook."""
    import jinja2

    source = Path(__file__).with_name("page.html.j2").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        standalone=standalone,
        title=view.title(summary),
        headlines=view.headlines(summary),
        tables=view.tables(summary, max_phases=200, max_kernels=200 if standalone else 10),
        details=counters.details(summary, most=50 if standalone else 10),
        notes=summary.notes,
    )
