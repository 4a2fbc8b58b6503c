"""The analysis process: `python -m stepsight.session.worker WRITTEN CAPTURE [NOTE...]` writes a window's summary.

WRITTEN is what the profiler wrote. Where CAPTURE is another path, it is an nsys report, and goes there redacted.
The worker reads standard input to its end first. That is the output of the tool that is still writing, if any.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from stepsight.analysis.counters import add_steps
from stepsight.api import summarize
from stepsight.capture.files import remove_fragments, writing_to
from stepsight.capture.nsys.redact import publish
from stepsight.errors import StepsightError, describe
from stepsight.markers import CUT_SHORT
from stepsight.session.results import CAP_VARIABLE, STEPS_VARIABLE
from stepsight.summary.rank_folders import ANALYSING
from stepsight.summary.retention import make_room
from stepsight.system.messages import log_failure
from stepsight.system.tools import LIBDW_HINT, error_sentence


def analyse_window(written: Path, capture: Path, notes: list[str]) -> None:
    tool_output = sys.stdin.buffer.read().decode(errors="replace")
    if not written.exists():
        if written.with_suffix(".qdstrm").exists():
            why = LIBDW_HINT
        elif tool_output:
            why = error_sentence(tool_output)
        else:
            why = "Is the disk full?"
        raise StepsightError(f"the profiler wrote no {capture}. {why}")
    if written != capture:
        capture = publish(written, capture, notes)
    summary = summarize(capture)
    summary.notes[:0] = notes
    if steps := json.loads(os.environ.get(STEPS_VARIABLE, "null")):
        add_steps(summary, steps)
    if summary.ranks and len(summary.ranks.rows) == 1:
        summary.ranks.rows[0].ended = next((note for note in notes if CUT_SHORT in note), None)
    summary.source.max_disk_gb = cap = json.loads(os.environ.get(CAP_VARIABLE, "null"))
    if cap is not None:
        with suppress(OSError):
            if removed := make_room(capture.parent, cap):
                summary.notes.append(f"Older raw captures were removed to stay under max_disk_gb={cap:g}: {removed}.")
    with writing_to(capture.parent):
        summary.save(capture.parent)


if __name__ == "__main__":
    try:
        analyse_window(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    except Exception as error:
        log_failure("analyse a window", error)
        sys.exit(describe(error))
    finally:
        remove_fragments(Path(sys.argv[2]).parent)
        with suppress(OSError):
            Path(sys.argv[2]).with_name(ANALYSING).unlink()
