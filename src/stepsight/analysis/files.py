"""From one or more files to one summary: it joins a job's ranks, and adds ncu's counters to a timeline."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from stepsight.analysis.counters import analyse_counters
from stepsight.analysis.ranks import merge_ranks
from stepsight.analysis.ranks.capture import ASSUMED, summarize_capture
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
        with errors_naming(files[0]):
            return analyse_counters(counters, ", ".join(counter_files))
    if len(parts) == 1:
        return next(iter(parts.values()))
    _check_one_job(parts)
    return merge_ranks(list(parts.values()))


def _check_one_job(parts: dict[Path, Summary]) -> None:
    """Refuse summaries that are not of different ranks in one window of one job."""
    owners: dict[int, Path] = {}
    sizes: dict[int, Path] = {}
    stages: dict[str, Path] = {}
    spans: dict[Path, range] = {}
    for file, summary in sorted(parts.items()):
        if summary.ranks is None or not summary.ranks.rows or ASSUMED in summary.notes:
            other = next(each for each in sorted(parts) if each != file)
            raise StepsightError(
                f"{file}: its rank is unknown, and {other} is a timeline too. Only different ranks of one job can be "
                "merged: give captures of one rank each, with the rank in their names, as in trace-rank3.json. "
                "For two runs, use `stepsight compare`."
            )
        for row in summary.ranks.rows:
            if (other := owners.setdefault(row.rank, file)) != file:
                raise StepsightError(
                    f"{file}: it holds rank {row.rank}, and so does {other}. Give each rank once. For two runs or "
                    "windows, use `stepsight compare`."
                )
        if summary.ranks.world_size:
            sizes.setdefault(summary.ranks.world_size, file)
        if summary.steps.stage:
            stages.setdefault(summary.steps.stage, file)
        if summary.steps.first is not None and summary.steps.count:
            spans[file] = range(summary.steps.first, summary.steps.first + summary.steps.count)
    for found, what in ((sizes, "a job of {} ranks"), (stages, "the stage {}")):
        if len(found) > 1:
            (one, file), (another, other) = list(found.items())[:2]
            raise StepsightError(
                f"{file}: it is from {what.format(one)}, and {other} from {what.format(another)}. "
                "Give the ranks of one window."
            )
    if spans:
        early, late = min(spans, key=lambda each: spans[each].stop), max(spans, key=lambda each: spans[each].start)
        if spans[early].stop <= spans[late].start:
            raise StepsightError(
                f"{early}: it ends at step {spans[early][-1]}, and {late} begins at step {spans[late].start}. "
                "Give the ranks of one window."
            )
