"""Readers turn each kind of capture into the same tables. The kind comes from the content, not the file's name."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.readers import kinds, packed
from stepsight.readers.ncu.export import read_csv
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.ncu.log import MESSAGE
from stepsight.readers.ncu.report import read_report as read_ncu_report
from stepsight.readers.nsys import read_export, read_report
from stepsight.readers.tables import Capture
from stepsight.readers.torch_trace import read_trace
from stepsight.summary import Summary
from stepsight.summary.run import is_run_file

_MAX_SUMMARY_BYTES = 64 * 2**20
_ZSTD = b"\x28\xb5\x2f\xfd"
# ncu's CSV can follow a program's log, whose lines may open with a bracket or be JSON themselves.
_ONE_JSON_DOCUMENT = re.compile(r'(?!\s*\{.*\}\s*\n\s*\S)\s*(\[\s*)?\{\s*"')
_KINDS = "Give an .nsys-rep, an nsys .sqlite export, an .ncu-rep, or in UTF-8 an ncu CSV or a torch.profiler trace."


def read(path: Path) -> Capture | Counters | Summary:
    if path.exists() and not path.is_file():
        raise StepsightError(f"this is neither a regular file nor a folder. {_KINDS}")
    size = path.stat().st_size
    if _head(path).startswith(packed.MAGIC):
        with packed.unpacked(path) as plain:
            content = _read_plain(plain)
    else:
        content = _read_plain(path)
    if isinstance(content, Capture | Counters) and path.stat().st_size != size:
        if isinstance(content, Capture):
            raise StepsightError(f"the file changed while it was read. {kinds.STILL_WRITING}")
        content.notes.append("The file was still growing, so later launches are missing.")  # ncu only appends.
    return content


def stored_summary(path: Path) -> Summary | None:
    """The summary in a file, or None if it holds anything else."""
    with suppress(OSError, StepsightError):
        if path.is_file() and path.stat().st_size <= _MAX_SUMMARY_BYTES:
            return Summary.load(path)
    return None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(kinds.HEAD_BYTES)


def _read_plain(path: Path) -> Capture | Counters | Summary:
    head = _head(path)
    if not head:
        raise StepsightError(f"the file is empty. {kinds.STILL_WRITING}")
    if head.startswith(kinds.NSYS_EXPORT):
        return read_export(path)
    if head.startswith(kinds.NSYS_REPORT):
        return read_report(path)
    if head.startswith(kinds.NCU_REPORT) or (head.startswith(_ZSTD) and path.suffix == ".ncu-repz"):
        return read_ncu_report(path)
    if path.suffix == ".qdstrm":
        raise StepsightError("nsys did not finish this report. Convert it with `nsys import`, which needs libdw.")
    if is_run_file(path):
        raise StepsightError(
            "it describes a whole run, not a window. Give it alone to `stepsight summarize`, or to stepsight.Run.load."
        )
    if cause := kinds.mistaken_kind(head):
        raise StepsightError(cause)
    text = head.decode("utf-8-sig", errors="replace")
    if (not _ONE_JSON_DOCUMENT.match(text) or MESSAGE.search(text)) and "\0" not in text:
        if found := read_csv(path):
            return found
        if kinds.is_nsys_stats(text):
            raise StepsightError(
                "it is a table from `nsys stats`, which lacks the rest of the timeline. Give the .nsys-rep or .sqlite "
                "that it was made from."
            )
    if not re.match(r"\s*[\[{]", text):
        raise StepsightError(f"this is not a capture that stepsight knows. {_KINDS}")
    if re.match(r'\s*\{\s*"schema_version"', text) and path.stat().st_size > _MAX_SUMMARY_BYTES:
        raise StepsightError(
            f"it is over {_MAX_SUMMARY_BYTES >> 20} MiB, which is too large for a summary. Summarize the capture again."
        )
    return Summary.load(path) if _is_summary(path) else read_trace(path)


def _is_summary(path: Path) -> bool:
    content = path.read_bytes() if path.stat().st_size <= _MAX_SUMMARY_BYTES else b""
    return b'"schema_version"' in content and b'"traceEvents"' not in content
