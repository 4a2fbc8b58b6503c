"""`summarize` and `compare`: from files to their summary or comparison."""

from __future__ import annotations

import math
import os
import re

from msgspec.structs import asdict

from stepsight.analysis.compare import compare_runs
from stepsight.analysis.compare.headline import gate
from stepsight.analysis.compare.run import Run
from stepsight.analysis.files import summarize_files
from stepsight.errors import SettingsError
from stepsight.readers import stored_summary
from stepsight.readers.paths import file_to_compare, files_to_summarize, path_text
from stepsight.report.comparison import Comparison
from stepsight.report.summary import Summary
from stepsight.summary import Summary as StoredSummary


def summarize(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], whole: bool = False, step_range: str | None = None
) -> Summary:
    """Summarize a capture of nsys, ncu or torch.profiler, or open a stored summary or window folder.

    An `out_dir` stands for its latest window, and any other folder for the captures in it, such as one for each rank.
    A run-*.json is no window, so `Run.load` opens that.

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
    return Summary(**asdict(summarize_files(files_to_summarize([path, *more]), whole, pattern)))


def compare(
    before: Summary | str | os.PathLike[str],
    after: Summary | str | os.PathLike[str],
    *,
    whole: bool = False,
    step_range: str | None = None,
    fail_if_slower: float | None = None,
) -> Comparison:
    """Say what changed per step between two summaries, or anything that `summarize` opens.

    Args:
        whole: Count everything in the captures, not only what was launched inside steps.
        step_range: A regular expression for the ranges that are steps, in a capture with none that stepsight knows.
        fail_if_slower: A limit in percent. The result's `gate.passed` says whether the step kept within it.

    Raises:
        StepsightError: A file can't be summarized. The message names the file, the cause and the remedy.
    """
    if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
        raise SettingsError(f"--fail-if-slower is {fail_if_slower}. Give a percentage of 0 or more, such as 5.")
    comparison = compare_runs(_open(before, whole, step_range), _open(after, whole, step_range))
    if fail_if_slower is not None:
        comparison.gate = gate(comparison, fail_if_slower)
    return Comparison(**asdict(comparison))


def _open(source: Summary | str | os.PathLike[str], whole: bool, step_range: str | None) -> Run:
    if isinstance(source, StoredSummary):
        return Run(source, source.source.file)
    file, name = file_to_compare(source), path_text(source)
    # The options apply to captures. A stored summary that was counted in the same way can be compared with one.
    if whole or step_range is not None:
        stored = stored_summary(file)
        if stored is not None and whole == (stored.steps.count is None):
            return Run(stored, name)
    return Run(summarize(file, whole=whole, step_range=step_range), name)
