"""Readers turn each kind of capture into the same tables. The kind comes from the content, not the file's name."""

from __future__ import annotations

import gzip
import lzma
import re
import tempfile
import zlib
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.readers.ncu.export import read_csv
from stepsight.readers.ncu.launches import Counters
from stepsight.readers.ncu.log import MESSAGE
from stepsight.readers.ncu.report import read_report as read_ncu_report
from stepsight.readers.nsys import read_export, read_report
from stepsight.readers.tables import Capture
from stepsight.readers.torch_trace import read_trace
from stepsight.summary import Summary

MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_SUMMARY_BYTES = 64 * 2**20
_ZSTD = b"\x28\xb5\x2f\xfd"
# ncu's CSV can follow a program's log, whose lines may open with a bracket or be JSON themselves.
_ONE_JSON_DOCUMENT = re.compile(r'(?!\s*\{.*\}\s*\n\s*\S)\s*(\[\s*)?\{\s*"')
_KINDS = "Give an .nsys-rep, an nsys .sqlite export, an .ncu-rep, or in UTF-8 an ncu CSV or a torch.profiler trace."


def read(path: Path) -> Capture | Counters | Summary:
    if path.exists() and not path.is_file():
        raise StepsightError(f"this is neither a regular file nor a window's folder. {_KINDS}")
    head = _head(path)
    if not head.startswith((b"\x1f\x8b", b"\xfd7zXZ")):
        return _read_plain(path)
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        unpacked = Path(folder, "capture")
        try:
            with (gzip.open if head[0] == 0x1F else lzma.open)(path, "rb") as source, unpacked.open("wb") as target:
                while chunk := source.read(2**24):
                    target.write(chunk)
                    if target.tell() > MAX_UNPACKED_BYTES:
                        raise StepsightError(
                            f"it unpacks to over {MAX_UNPACKED_BYTES / 2**30:g} GiB. Capture fewer steps."
                        )
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
            raise StepsightError(f"the compressed file is cut short or damaged ({error}). Copy it again.") from None
        return _read_plain(unpacked)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _read_plain(path: Path) -> Capture | Counters | Summary:
    head = _head(path)
    if not head:
        raise StepsightError("the file is empty. If the profiler is still writing it, wait for it to finish.")
    if head.startswith(b"SQLite format 3"):
        return read_export(path)
    if head.startswith(b"NVIDIA Tegra Profiler Report"):
        return read_report(path)
    if head.startswith(b"NVR\0") or (head.startswith(_ZSTD) and path.suffix == ".ncu-repz"):
        return read_ncu_report(path)
    if path.suffix == ".qdstrm":
        raise StepsightError("nsys did not finish this report. Convert it with `nsys import`, which needs libdw.")
    text = head.decode("utf-8-sig", errors="replace")
    if (not _ONE_JSON_DOCUMENT.match(text) or MESSAGE.search(text)) and "\0" not in text and (found := read_csv(path)):
        return found
    if not re.match(r"\s*[\[{]", text):
        raise StepsightError(f"this is not a capture that stepsight knows. {_KINDS}")
    return Summary.load(path) if _is_summary(path) else read_trace(path)


def _is_summary(path: Path) -> bool:
    content = path.read_bytes() if path.stat().st_size <= _MAX_SUMMARY_BYTES else b""
    return b'"schema_version"' in content and b'"traceEvents"' not in content
