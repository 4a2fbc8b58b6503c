"""From two files to their comparison."""

from __future__ import annotations

import math
import os
import shlex
from contextlib import suppress
from pathlib import Path

from stepsight.analysis.compare import compare_runs
from stepsight.analysis.compare.headline import gate
from stepsight.analysis.compare.run import Run
from stepsight.api.summarizing import summarize
from stepsight.errors import SettingsError, StepsightError
from stepsight.summary import SUMMARY_FILE, Summary
from stepsight.summary.comparison import Comparison

_MAX_LISTED = 5
_MAX_SUMMARY_BYTES = 64 * 2**20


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
    return comparison


def _locate(path: str | os.PathLike[str]) -> Path:
    """The file that a path stands for: itself, or the summary of a window's folder or of an out_dir's only window."""
    given = Path(path).expanduser()
    if os.path.isfile(given / SUMMARY_FILE):
        return given / SUMMARY_FILE
    found = sorted(given.glob(f"*/{SUMMARY_FILE}")) if os.path.isdir(given) else []
    if len(found) > 1:
        listed = "".join(f"\n  {shlex.quote(str(file.parent))}" for file in found[-_MAX_LISTED:])
        raise StepsightError(f"{given}: it holds {len(found)} windows. Give one of them. The latest is last:{listed}")
    return found[0] if found else given


def _open(source: Summary | str | os.PathLike[str], whole: bool, step_range: str | None) -> Run:
    if isinstance(source, Summary):
        return Run(source, source.source.file)
    file, name = _locate(source), os.fsencode(source).decode(errors="replace")
    # The options are for captures. A stored summary that was counted in the same way can stand beside one.
    if (whole or step_range is not None) and (stored := _stored(file)) and whole == (stored.steps.count is None):
        return Run(stored, name)
    return Run(summarize(file, whole=whole, step_range=step_range), name)


def _stored(file: Path) -> Summary | None:
    with suppress(OSError, StepsightError):
        if file.is_file() and file.stat().st_size <= _MAX_SUMMARY_BYTES:
            return Summary.load(file)
    return None
