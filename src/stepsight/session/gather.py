"""`python -m stepsight.session.gather WINDOW`: rank zero's process that awaits the ranks' summaries and merges them.

Standard input gives its `Gathering` as JSON. It only reads files, so no rank can hold it past its time limits.
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stepsight.analysis.ranks import merge_ranks
from stepsight.errors import StepsightError, describe
from stepsight.report.summary import Summary
from stepsight.session.results import ANALYSIS_TIMEOUT_S, Gathering
from stepsight.summary import SUMMARY_FILE
from stepsight.summary.rank_folders import ANALYSING, HURRY, rank_folders
from stepsight.summary.ranks import name_ranks
from stepsight.system.messages import log_failure

_HURRIED_WAIT_S = 8
_LONGEST_WAIT_S = ANALYSIS_TIMEOUT_S - 20
_POLL_INTERVAL_S = 0.2


def gather(window: Path, wanted: Gathering) -> Summary:
    began = time.monotonic()
    parts: dict[int, Summary] = {}
    while True:
        folders = {rank: folder for rank, folder in rank_folders(window).items() if rank not in parts}
        # Listing a folder makes a network file system look again.
        files = {rank: {file.name for file in folder.glob("*")} for rank, folder in folders.items()}
        for rank, folder in folders.items():
            if SUMMARY_FILE in files[rank]:
                with suppress(OSError, StepsightError):
                    parts[rank] = _load(folder, keep_all=rank < min(parts, default=rank + 1))
        came = {row.rank for part in parts.values() if part.ranks for row in part.ranks.rows}
        missing = set(wanted.ranks) - came
        if any(ANALYSING in names for names in files.values()):
            limit_s: float = _LONGEST_WAIT_S
        elif came and missing <= set(wanted.absent):
            limit_s = 0
        else:
            limit_s = min(wanted.wait_s, _HURRIED_WAIT_S if (window / HURRY).exists() else _LONGEST_WAIT_S)
        if not missing or time.monotonic() - began >= limit_s:
            break
        time.sleep(_POLL_INTERVAL_S)
    if not came:
        raise StepsightError(f"no window came from {name_ranks(missing)} to {window}. Every rank must see that folder.")
    return merge_ranks(list(parts.values()), sorted(missing))


def _load(folder: Path, keep_all: bool) -> Summary:
    """Only the lowest rank's large parts are shown, and a job can have thousands of ranks."""
    summary = Summary.load(folder / SUMMARY_FILE)
    summary.source.file = f"{folder.name}/{summary.source.file}"
    if not keep_all:
        summary.timeline, summary.spread, summary.kernel_rows = None, None, []
    return summary


if __name__ == "__main__":
    try:
        gather(folder := Path(sys.argv[1]), msgspec.json.decode(sys.stdin.read(), type=Gathering)).save(folder)
    except Exception as error:
        log_failure("merge the ranks' windows", error)
        sys.exit(describe(error))
