"""`stepsight.Summary`: the stored summary, with the methods that show and save it."""

from __future__ import annotations

from pathlib import Path

from stepsight import summary as stored
from stepsight.report.html import render_html
from stepsight.report.terminal import render_text
from stepsight.summary import PAGE_FILE, SUMMARY_FILE


class Summary(stored.Summary):
    """Where a window's time went. It prints as one screen of text, and a notebook shows it as the report page.

    Times and counts are totals over the window. None means not measured, and `notes` says why.
    """

    def to_html(self) -> str:
        return render_html(self, standalone=True)

    def save(self, folder: str | Path) -> list[Path]:
        """Write the page, then summary.json, whose presence marks a window as finished. Each appears whole."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in ((PAGE_FILE, self.to_html()), (SUMMARY_FILE, self.to_json())):
            partial = folder / f"{name}.partial"
            partial.write_text(text, "utf-8")
            partial.replace(folder / name)
        return [folder / SUMMARY_FILE, folder / PAGE_FILE]

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_html(self, standalone=False)
