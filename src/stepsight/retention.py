"""The cap on disk use. Only raw captures that stepsight recorded are removed, the oldest first."""

from __future__ import annotations

import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.rank_folders import rank_folders, rank_of
from stepsight.summary import SUMMARY_FILE, Summary

_WINDOW_FOLDER = re.compile(r"\d{8}-\d{6}-([a-z]+-)?(step\d{6,}|pid\d+|ncu)(-\d+)?")
_RAW_FILES = ("capture.pt.trace.json", "capture.nsys-rep", "capture.sqlite", "capture.ncu-rep", "host.trace.json")
_UNFINISHED_S = 3600  # A capture with no summary may be in use, by this job or another, until it is this old.


def make_room(newest: Path, max_gb: float) -> int:
    """Bring the raw captures in the folders beside `newest` under the cap, and say how many were removed."""
    if (rank := rank_of(newest)) is not None:
        newest = newest.parent
        if rank != min(rank_folders(newest)):  # One rank does it for all that share the disk.
            return 0
    captures = sorted(_raw_captures(newest.parent))
    excess, removed = sum(size for _, size, _ in captures) - max_gb * 1e9, 0
    for written, size, file in captures:
        finished = file.with_name(SUMMARY_FILE).exists() or time.time() - written > _UNFINISHED_S
        if excess > 0 and finished and newest not in file.parents:
            with suppress(OSError):
                file.unlink(missing_ok=True)  # Another worker may be making room too.
                excess -= size
                removed += 1
    return removed


def _raw_captures(out_dir: Path) -> Iterator[tuple[float, int, Path]]:
    windows = [each for each in out_dir.iterdir() if _WINDOW_FOLDER.fullmatch(each.name) and not each.is_symlink()]
    for folder in windows + [each for window in windows for each in rank_folders(window).values()]:
        if not folder.is_symlink():
            for name in _RAW_FILES:
                with suppress(OSError, StepsightError):
                    if stat.S_ISREG((found := (folder / name).lstat()).st_mode) and _is_ours(folder / name):
                        yield found.st_mtime, found.st_size, folder / name


def _is_ours(file: Path) -> bool:
    """`nsys stats` leaves an export of that name too."""
    return file.suffix != ".sqlite" or Summary.load(file.with_name(SUMMARY_FILE)).source.file == file.name
