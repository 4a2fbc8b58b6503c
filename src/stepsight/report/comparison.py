"""What `stepsight.compare` returns: the comparison's data, with the methods that show it."""

from __future__ import annotations

from stepsight.report.compare_html import render_html
from stepsight.report.compare_terminal import render_text
from stepsight.summary import comparison as stored


class Comparison(stored.Comparison):
    """What changed between two runs. It prints as one screen of text, and a notebook shows it as a page."""

    def to_html(self) -> str:
        return render_html(self, standalone=True)

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_html(self, standalone=False)
