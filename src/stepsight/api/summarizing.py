"""From files to their summary."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepsight.analysis.counters import analyse_counters
from stepsight.analysis.merge import merge_counters
from stepsight.analysis.ranks import merge_ranks
from stepsight.analysis.ranks.capture import summarize_capture
from stepsight.analysis.ranks.one_job import check_one_job
from stepsight.analysis.ranks.split import Members, members_of
from stepsight.analysis.steps import Scope
from stepsight.errors import SettingsError, StepsightError
from stepsight.readers import read
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.tables import Capture
from stepsight.summary import SUMMARY_FILE, Summary
from stepsight.summary.rank_folders import rank_folders


class _Timeline(NamedTuple):
    file: Path
    capture: Capture
    members: Members


def summarize(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], whole: bool = False, step_range: str | None = None
) -> Summary:
    """Summarize a capture of nsys, ncu or torch.profiler, or open a stored summary or window folder.

    Args:
        more: Further files to merge. They are the captures or summaries of a job's other ranks, or ncu's files.
        whole: Count everything in the file, not only what was launched inside steps.
        step_range: A regular expression for the ranges that are steps, in a file with none that stepsight knows.

    Raises:
        StepsightError: A file can't be summarized. The message names the file, the cause and the remedy.
    """
    try:
        pattern = None if step_range is None else re.compile(step_range)
    except re.error as error:
        raise SettingsError(f"the step range {step_range!r} is not a regular expression: {error}.") from None
    files = list({os.path.realpath(file): file for given in (path, *more) for file in _locate(given)}.values())
    counters, counter_files = Counters(), list[str]()
    parts: dict[Path, Summary] = {}
    lowest: _Timeline | None = None  # It waits for ncu's files. The other ranks' captures need not stay in memory.

    def add(timeline: _Timeline, add_counters: Callable[[Summary, Scope], None] | None = None) -> None:
        file, capture, members = timeline
        with _naming(file):
            parts[file] = summarize_capture(capture, _name(file), members, whole, pattern, add_counters)

    def with_counters(summary: Summary, scope: Scope) -> None:
        merge_counters(summary, scope.counted.kernels, counters, ", ".join(counter_files))

    stored: Path | None = None
    for file in files:
        with _naming(file):
            content = read(file)
        if isinstance(content, Summary):
            parts[stored := file] = content
        elif isinstance(content, Counters):
            counters.extend(content)
            counter_files.append(_name(file))
        else:
            timeline = _Timeline(file, content, members_of(content, _name(file)))
            if lowest is not None:
                lowest, timeline = sorted((lowest, timeline), key=lambda each: min(each.members.processes, default=0))
                add(timeline)
            else:
                lowest = timeline
    if stored is not None and (whole or pattern or counter_files):
        raise StepsightError(
            f"{stored}: a stored summary can't be counted again. Give the capture that it was made from, "
            f"{parts[stored].source.file}."
        )
    if lowest is not None:
        add(lowest, with_counters if counter_files else None)
    if not parts:
        if pattern:
            counters.notes.append("--step-range was not used, since ncu's launches belong to no step.")
        return analyse_counters(counters, ", ".join(counter_files))
    if len(parts) == 1:
        return next(iter(parts.values()))
    check_one_job(parts)
    return merge_ranks(list(parts.values()))


def _locate(path: str | os.PathLike[str]) -> list[Path]:
    """A window's folder stands for its summary or, where rank zero left none, for those of its ranks."""
    file = Path(path).expanduser()
    with _naming(file):
        if (file / SUMMARY_FILE).is_file():
            return [file / SUMMARY_FILE]
        of_ranks = [folder / SUMMARY_FILE for folder in rank_folders(file).values()] if file.is_dir() else []
        return [each for each in of_ranks if each.is_file()] or [file]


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
