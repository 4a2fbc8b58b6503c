"""The analysis process: `python -m stepsight.worker CAPTURE [NOTE...]` writes the summary beside the capture.

It reads standard input to its end first. That is the output of the tool that is still writing the capture, if any.
"""

from __future__ import annotations

import sys
from pathlib import Path

from stepsight.api import summarize
from stepsight.errors import StepsightError, describe
from stepsight.tools import LIBDW_HINT, gist


def analyse_window(capture: Path, notes: list[str]) -> None:
    said = sys.stdin.buffer.read().decode(errors="replace")
    if not capture.exists():
        why = LIBDW_HINT if capture.with_suffix(".qdstrm").exists() else gist(said) if said else "Is the disk full?"
        raise StepsightError(f"the profiler wrote no {capture}. {why}")
    summary = summarize(capture)
    summary.notes[:0] = notes
    summary.save(capture.parent)


if __name__ == "__main__":
    try:
        analyse_window(Path(sys.argv[1]), sys.argv[2:])
    except Exception as error:
        sys.exit(describe(error))
