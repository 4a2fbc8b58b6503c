"""Which nsys recorded a report, and whether that is why another can't export it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from stepsight.system.tools import error_sentence, run_tool


class Release(NamedTuple):
    """A version of nsys, such as 2025.3.1."""

    year: int
    number: int
    patch: int

    def __str__(self) -> str:
        return ".".join(map(str, self))


def recorded_with(report: Path) -> Release | None:
    """A report's first line ends in the version, as in 2025@3@1@90."""
    with report.open("rb") as file:
        return _release_in(file.readline(200).decode(errors="replace"))


def why_not_exported(report: Path, nsys: str, output: str) -> str:
    """The cause and the remedy, given what a failed `nsys export` printed."""
    recorded, installed = recorded_with(report), _release_in(run_tool(nsys, "--version", timeout=30).stdout)
    if recorded and installed and recorded > installed:
        return (
            f"nsys {recorded} recorded it, and the older nsys {installed} here can't open it. Set STEPSIGHT_NSYS to "
            f"nsys {recorded} or later, or export it where it was recorded (`nsys export --type sqlite`)."
        )
    return (
        f"nsys could not export it: {error_sentence(output)} It may be cut short or damaged: copy it again, or "
        "export it with the nsys that recorded it (`nsys export --type sqlite`)."
    )


def _release_in(text: str) -> Release | None:
    found = re.search(r"(20\d\d)[.@](\d+)[.@](\d+)", text)
    return Release(*map(int, found.groups())) if found else None
