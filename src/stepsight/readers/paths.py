"""From the paths that a user gives to the files to read, and how those files are named in results and errors."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.readers.kinds import is_capture
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.rank_folders import rank_folders
from stepsight.summary.run import RUN_FILES, is_run_file
from stepsight.system.messages import say

_MAX_LISTED = 5
_NO_MEMORY = "there is not enough memory to summarize it. Use a machine or a job with more, or capture fewer steps."


def files_to_summarize(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file once. A folder stands for its window's summaries or, where there are none, for its captures."""
    files = [file for path in paths for file in _files_at(latest_window(Path(path).expanduser()))]
    return list({os.path.realpath(file): file for file in files}.values())


def latest_window(path: Path) -> Path:
    """The folder of an out_dir's latest window. Any other path is returned as it is."""
    windows = _windows_in(path)
    if len(windows) > 1:
        say(f"{path} holds {len(windows)} windows, and this is the latest: {windows[-1]}")
    return windows[-1] if windows else path


def latest_run(path: Path) -> Path | None:
    """The file of an out_dir's latest run: their names begin with the time."""
    with errors_naming(path):
        return max(filter(is_run_file, path.glob(RUN_FILES)), default=None)


def holds_a_window(folder: Path) -> bool:
    with suppress(StepsightError):
        return bool(_windows_in(folder) or _files_at(folder))
    return False


def file_to_compare(path: str | os.PathLike[str]) -> Path:
    """What a path stands for: itself, or the summary of a window's folder or of an out_dir's only window."""
    given = Path(path).expanduser()
    windows = _windows_in(given)
    if len(windows) > 1:
        listed = "".join(f"\n  {shlex.quote(str(window))}" for window in windows[-_MAX_LISTED:])
        raise StepsightError(f"{given}: it holds {len(windows)} windows. Give one of them. The latest is last:{listed}")
    window = windows[0] if windows else given
    return window / SUMMARY_FILE if os.path.isfile(window / SUMMARY_FILE) else window


def _windows_in(path: Path) -> list[Path]:
    """An out_dir's windows that have been summarized, oldest first: their names begin with the time."""
    with errors_naming(path):
        if not path.is_dir() or _summaries_in(path):
            return []
        return sorted(filter(_summaries_in, path.iterdir()))


def _summaries_in(window: Path) -> list[Path]:
    """A window's summary or, where rank zero left none, its ranks'."""
    if os.path.isfile(window / SUMMARY_FILE):
        return [window / SUMMARY_FILE]
    of_ranks = [folder / SUMMARY_FILE for folder in rank_folders(window).values()] if os.path.isdir(window) else []
    return list(filter(os.path.isfile, of_ranks))


def _files_at(path: Path) -> list[Path]:
    with errors_naming(path):
        if not path.is_dir():
            return [path]
        folders = [path, *filter(Path.is_dir, rank_folders(path).values())]
        if found := _summaries_in(path) or [file for folder in folders for file in _captures_in(folder)]:
            return found
        raise StepsightError(
            "this folder holds neither a summarized window nor a capture. Give an out_dir, a window's folder, the "
            "folder that holds the ranks' traces, or a file."
        )


def _captures_in(folder: Path) -> list[Path]:
    """Of a capture and its other forms, such as an export or an unpacked copy, only the newest counts."""
    captures = [file for file in folder.iterdir() if file.is_file() and is_capture(file)]
    by_name = {_name_of_capture(file): file for file in sorted(captures, key=os.path.getmtime)}
    return sorted(by_name.values())


def _name_of_capture(file: Path) -> str:
    return file.name.removesuffix(".gz").removesuffix(".xz").removesuffix(".nsys-rep").removesuffix(".sqlite")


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
    except MemoryError:
        raise StepsightError(f"{file}: {_NO_MEMORY}") from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise StepsightError(f"{file}: {_NO_MEMORY}") from None
        raise StepsightError(f"{file}: {error.strerror or error}. Give the path of a readable capture.") from None
