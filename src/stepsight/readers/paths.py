"""From the paths that a user gives to the files to read, and how those files are named in results and errors."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.rank_folders import rank_folders

_MAX_LISTED = 5


def files_to_summarize(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file once. A window's folder stands for its summary or, where rank zero left none, for its ranks'."""
    files = [file for path in paths for file in _files_at(Path(path).expanduser())]
    return list({os.path.realpath(file): file for file in files}.values())


def _files_at(path: Path) -> list[Path]:
    with errors_naming(path):
        if (path / SUMMARY_FILE).is_file():
            return [path / SUMMARY_FILE]
        of_ranks = [folder / SUMMARY_FILE for folder in rank_folders(path).values()] if path.is_dir() else []
        return [each for each in of_ranks if each.is_file()] or [path]


def file_to_compare(path: str | os.PathLike[str]) -> Path:
    """The file that a path stands for: itself, or the summary of a window's folder or of an out_dir's only window."""
    given = Path(path).expanduser()
    if os.path.isfile(given / SUMMARY_FILE):
        return given / SUMMARY_FILE
    found = sorted(given.glob(f"*/{SUMMARY_FILE}")) if os.path.isdir(given) else []
    if len(found) > 1:
        listed = "".join(f"\n  {shlex.quote(str(file.parent))}" for file in found[-_MAX_LISTED:])
        raise StepsightError(f"{given}: it holds {len(found)} windows. Give one of them. The latest is last:{listed}")
    return found[0] if found else given


def path_text(path: str | os.PathLike[str]) -> str:
    """A path as text that JSON can hold, whatever its bytes."""
    return os.fsencode(path).decode(errors="replace")


@contextmanager
def errors_naming(file: Path) -> Iterator[None]:
    """Start the message of an error in the block with the file's path."""
    try:
        yield
    except StepsightError as error:
        raise StepsightError(f"{file}: {error}") from None
    except OSError as error:
        raise StepsightError(f"{file}: {error.strerror or error}. Give the path of a readable capture.") from None
