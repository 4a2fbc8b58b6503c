"""What torch.compile has compiled again, and where its graphs break.

Dynamo keeps records of both, whatever it is told to log. They are read once, as a window closes, so nothing is hooked
into the compiler. torch doesn't document them, so they are read only on versions where a test has seen them work.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stepsight import markers
from stepsight.capture.line_names import PACKAGE_FILES
from stepsight.system import versions

_TESTED_TORCH = ([2, 11], [2, 12], [2, 13], [2, 14], [2, 16])
_MOST_BREAKS = 100
_MOST_CHARACTERS = 140
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")  # Dynamo's name for the code after a break.
_LIMIT_REACHED = re.compile(r".*recompile[ _]limit")
_MODULE_PARTS = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class BaselineSteps(NamedTuple):
    """The unprofiled steps that were timed before a window. Times are on `perf_counter_ns`."""

    start: int
    end: int
    steps: int


def compiler_marks(now_ns: int, baseline: BaselineSteps | None) -> Iterator[str]:
    """There are none in a job that has not loaded Dynamo."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo is None or versions.numbers(sys.modules["torch"].__version__)[:2] not in _TESTED_TORCH:
        return
    yield from _recompilations(dynamo.get_compilation_metrics(), now_ns, baseline)
    yield from _graph_breaks(list(dynamo.graph_break_reasons))


def _recompilations(records: list[Any], now_ns: int, baseline: BaselineSteps | None) -> Iterator[str]:
    """A record's id is its function's number, a slash, and how often that function had been compiled before.

    Later work on a graph, such as compiling its backward pass, has a record with the same id and no reason.
    """
    clock_offset = time.perf_counter_ns() - time.time_ns()
    functions = {str(each.compile_id).rpartition("/")[0]: _function(each) for each in records if each.co_name}
    for record in records:
        function, _, times_before = str(record.compile_id).rpartition("/")
        if not function or times_before == "0":
            continue
        start, ms = record.start_time_us * 1000 + clock_offset, (record.end_time_us - record.start_time_us) / 1000
        in_baseline = baseline is not None and baseline.start < start + ms * 1e6 < baseline.end
        yield markers.facts_mark(
            markers.RECOMPILED,
            function=markers.word(functions.get(function)),
            reason=markers.word(record.recompile_reason and plain_guard(record.recompile_reason)),
            gave_up=bool(_LIMIT_REACHED.match(record.fail_reason or "")),
            ago_ms=markers.listed([(now_ns - start) / 1e6]),
            ms=markers.listed([ms]),
            baseline_step_ms=round(ms / baseline.steps, 3) if baseline and in_baseline else None,
        )


def _graph_breaks(records: list[Any]) -> Iterator[str]:
    """One for each place. That is the innermost line of the job's own, or else of a library other than torch."""
    torch_files = os.path.dirname(str(sys.modules["torch"].__file__)) + os.sep
    reasons = {}
    for record in records:
        frames = [frame for frame in reversed(record.user_stack) if not frame.filename.startswith(torch_files)]
        if frames and not frames[0].filename.startswith(PACKAGE_FILES):
            frame = next((each for each in frames if "-packages" not in each.filename), frames[0])
            reasons[_place(frame.filename, frame.lineno, frame.name)] = _without_private_text(record.reason)
    for line, reason in list(reasons.items())[:_MOST_BREAKS]:
        yield markers.facts_mark(markers.GRAPH_BREAK, line=markers.word(line), reason=markers.word(reason))


def plain_guard(reason: str) -> str:
    """A failed guard, such as "tensor x size mismatch at index 0. expected 8, actual 9", with names left unquoted."""
    guard = re.sub(r"^[!\d/]+: ", "", reason)
    guard = re.sub(r"\['([A-Za-z_]\w{0,30})'\]", r"[\1]", _MODULE_PARTS.sub(r".\1", guard))
    return _without_private_text(re.sub(r"^tensor '([^']*)'", r"tensor \1", guard))


def _without_private_text(text: str) -> str:
    """The first line, up to any string, path or comment: Dynamo quotes the job's values and its source."""
    line = text.partition("\n")[0].partition("#")[0].strip()
    kept = re.split(r"""['"]|\S*/[^\s/]+/""", line, maxsplit=1)[0][:_MOST_CHARACTERS]
    return kept if kept == line else f"{kept}..."


def _function(record: Any) -> str:
    return _place(record.co_filename, record.co_firstlineno, record.co_name)


def _place(file: str, line: int, function: str) -> str:
    resumed = _RESUMED.fullmatch(function)
    return f"{os.path.basename(file)}:{line} in {resumed[1] if resumed else function}"
