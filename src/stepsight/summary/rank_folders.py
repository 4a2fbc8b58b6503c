"""A window of several ranks on disk: the merged summary, and below it a folder for each rank's own files."""

from __future__ import annotations

import re
from pathlib import Path

ANALYSING = ".analysing"  # In a rank's folder, while its summary is on the way.
HURRY = ".hurry"  # In the window's folder, once rank zero can't wait long.


def rank_folder(window: Path, rank: int) -> Path:
    return window / f"rank{rank}"


def rank_of(folder: Path) -> int | None:
    found = re.fullmatch(r"rank(\d{1,9})", folder.name)
    return int(found[1]) if found else None


def rank_folders(window: Path) -> dict[int, Path]:
    """By rank, in order. Ranks that share an nsys session have one folder, named after the one that started it."""
    return dict(sorted((rank, each) for each in window.glob("rank*") if (rank := rank_of(each)) is not None))
