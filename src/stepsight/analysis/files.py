"""From one or more files to one summary: it joins a job's ranks, and adds ncu's counters to a timeline."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from stepsight.analysis.counters import analyse_counters
from stepsight.analysis.ranks import merge_ranks
from stepsight.analysis.ranks.capture import summarize_capture
from stepsight.analysis.ranks.one_job import check_one_job
from stepsight.analysis.ranks.split import CaptureRanks, ranks_in
from stepsight.errors import StepsightError
from stepsight.readers import read
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.paths import errors_naming, path_text
from stepsight.readers.tables import Capture
from stepsight.summary import Summary


class _CaptureFile(NamedTuple):
    """A capture that has been read, but not yet analysed."""

    file: Path
    capture: Capture
    members: CaptureRanks


def summarize_files(files: list[Path], whole: bool, pattern: re.Pattern[str] | None) -> Summary:
    counters, counter_files = Counters(), list[str]()
    parts: dict[Path, Summary] = {}
    stored: Path | None = None
    lowest: _CaptureFile | None = None  # It waits for ncu's files. The other ranks' captures need not stay in memory.

    def add(found: _CaptureFile, ncu: tuple[Counters, str] | None = None) -> None:
        file, capture, members = found
        with errors_naming(file):
            parts[file] = summarize_capture(
                capture, path_text(file.name), members, whole=whole, pattern=pattern, ncu=ncu
            )

    for file in files:
        with errors_naming(file):
            content = read(file)
        if isinstance(content, Summary):
            parts[file] = content
            stored = file
        elif isinstance(content, Counters):
            counters.extend(content)
            counter_files.append(path_text(file.name))
        else:
            found = _CaptureFile(file, content, ranks_in(content, path_text(file.name)))
            if lowest is None:
                lowest = found
            else:
                lowest, found = sorted((lowest, found), key=lambda each: min(each.members.processes, default=0))
                add(found)
    if stored is not None and (whole or pattern or counter_files):
        raise StepsightError(
            f"{stored}: a stored summary can't be counted again. Give the capture that it was made from, "
            f"{parts[stored].source.file}."
        )
    if lowest is not None:
        add(lowest, (counters, ", ".join(counter_files)) if counter_files else None)
    if not parts:
        if pattern:
            counters.notes.append("--step-range was not used, since ncu's launches belong to no step.")
        return analyse_counters(counters, ", ".join(counter_files))
    if len(parts) == 1:
        return next(iter(parts.values()))
    check_one_job(parts)
    return merge_ranks(list(parts.values()))
