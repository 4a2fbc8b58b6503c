"""Where a command's `--html` goes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from stepsight.errors import StepsightError


def write_page(html: str, page: Path, sources: Iterable[Path]) -> None:
    """`sources` are the command's inputs, which the page must not replace."""
    try:
        if page.exists() and any(source.exists() and page.samefile(source) for source in sources):
            raise StepsightError(f"{page}: the page would overwrite the capture. Give --html another name.")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(html, "utf-8")
    except OSError as error:
        raise StepsightError(f"{page}: {error.strerror}. Give --html a file that can be written.") from None
