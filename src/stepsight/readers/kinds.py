"""How each kind of file begins: the captures, and what people give in their place."""

from __future__ import annotations

import re
from pathlib import Path

from stepsight.readers import packed

HEAD_BYTES = 4096
NSYS_EXPORT, NSYS_REPORT, NCU_REPORT = b"SQLite format 3", b"NVIDIA Tegra Profiler Report", b"NVR\0"
STILL_WRITING = "If the profiler is still writing it, wait for it to finish."

_TRACE = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*[\[{].*"(traceEvents|deviceProperties|ph)"\s*:')
_XPROF = (
    "it is a trace of XProf, the profiler of JAX and TensorFlow, which stepsight doesn't read. Record the job with "
    "`nsys profile`, and give the .nsys-rep."
)
_MISTAKES = {
    rb"(?s)PK\x03\x04|.{257}ustar|7z\xbc\xaf|Rar!": "it is an archive. Unpack it, and give the capture inside.",
    rb"\x28\xb5\x2f\xfd|BZh\d|\x04\x22\x4d\x18": "it is packed with zstd, bzip2 or lz4. Unpack it first.",
    rb"\x1f\x8b|\xfd7zXZ": "it is compressed twice. Unpack it once.",
    rb"version https://git-lfs": "it is a Git LFS pointer. Fetch the capture with `git lfs pull`.",
    rb"(?i)\s*<(!doctype|html)": "it is a web page. Give the capture itself, or the summary.json beside a report.",
    rb"\0{100}": f"it begins with zeros, as an unfinished nsys export does. {STILL_WRITING} If not, export it again.",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "it is UTF-32 text. Save it as UTF-8.",
    rb"\xff\xfe|\xfe\xff|\0?([\t-~]\0){16}": (
        "it is UTF-16 text, as PowerShell's `>` writes. Save it as UTF-8, or have ncu write it with --log-file."
    ),
    rb'(?s)\s*\{.*("highres-ticks"|"args":\s*\{\s*"name":\s*"/(device|host):)': _XPROF,
    rb"(?s)\n.{1,16}\x12./(device|host):": _XPROF,  # Its .xplane.pb.
}
# What `nsys stats` says before a table, and the columns of its summaries and traces.
_NSYS_STATS = re.compile(
    r"Processing \[.*\] with \[|Time ?\(%\)\W+Total Time|Total \(\w+\)\W+Count|Start ?\(\w+\)\W+(End|Duration)"
    r"|Total (Proj )?Time \(\w+\)|API Start \(\w+\)"
)


def mistaken_kind(head: bytes) -> str | None:
    """Why a file that begins like this is no capture, and what to do."""
    return next((cause for start, cause in _MISTAKES.items() if re.match(start, head)), None)


def is_nsys_stats(head: str) -> bool:
    return bool(_NSYS_STATS.search(head))


def is_capture(path: Path) -> bool:
    """Tells a folder's traces, exports and reports from its other files, without reading them."""
    head = packed.head(path, HEAD_BYTES)
    if head.startswith(NSYS_EXPORT):
        return ".sqlite" in path.suffixes  # Trackers keep databases too.
    return head.startswith((NSYS_REPORT, NCU_REPORT)) or bool(_TRACE.match(head))
