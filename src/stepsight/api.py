"""From files to their summary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepsight.analysis import analyse_with_scope, conclude
from stepsight.analysis.counters import analyse_counters
from stepsight.analysis.merge import merge_counters
from stepsight.errors import SettingsError, StepsightError
from stepsight.readers import read
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.tables import Capture
from stepsight.summary import SUMMARY_FILE, Summary


def summarize(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], whole: bool = False, step_range: str | None = None
) -> Summary:
    """Summarize a capture of nsys, ncu or torch.profiler, or open a stored summary or window folder.

    Args:
        more: Further files to merge. Of all the files, one may be a timeline, and the rest must be ncu's.
        whole: Count everything in the file, not only what was launched inside steps.
        step_range: A regular expression for the ranges that are steps, in a file with none that stepsight knows.

    Raises:
        StepsightError: A file can't be summarized. The message names the file, the cause and the remedy.
    """
    try:
        pattern = None if step_range is None else re.compile(step_range)
    except re.error as error:
        raise SettingsError(f"the step range {step_range!r} is not a regular expression: {error}.") from None
    files = list({os.path.realpath(file): file for file in map(_locate, (path, *more))}.values())
    timeline: tuple[Path, Capture] | None = None
    counters, counter_files = Counters(), []
    for file in files:
        with _naming(file):
            content = read(file)
            if isinstance(content, Summary):
                if len(files) == 1 and not (whole or pattern):
                    return content
                raise StepsightError(
                    f"a stored summary can't be counted again. Give the capture that it was made from, "
                    f"{content.source.file}."
                )
            if isinstance(content, Counters):
                counters.extend(content)
                counter_files.append(_name(file))
            elif timeline is None:
                timeline = (file, content)
            else:
                raise StepsightError(f"{timeline[0]} is a timeline too, and only ncu's files can be merged into one.")
    if timeline is None:
        if pattern:
            counters.notes.append("--step-range was not used, since ncu's launches belong to no step.")
        return analyse_counters(counters, ", ".join(counter_files))
    file, capture = timeline
    with _naming(file):
        summary, scope = analyse_with_scope(capture, _name(file), whole, pattern)
        if counter_files:
            merge_counters(summary, scope.counted.kernels, counters, ", ".join(counter_files))
        conclude(capture, scope, summary)
    return summary


def _locate(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    with _naming(file):
        return file / SUMMARY_FILE if (file / SUMMARY_FILE).is_file() else file


def _name(file: Path) -> str:
    return os.fsencode(file.name).decode(errors="replace")


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except StepsightError as error:
        raise StepsightError(f"{file}: {error}") from None
    except OSError as error:
        raise StepsightError(f"{file}: {error.strerror or error}. Give the path of a readable capture.") from None
