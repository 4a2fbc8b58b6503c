"""The captures that a path stands for, and what opens each."""

from __future__ import annotations

from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.readers import kinds, packed, stored_summary
from stepsight.readers.paths import errors_naming, files_to_summarize
from stepsight.report.perfetto import for_perfetto
from stepsight.summary import Summary
from stepsight.summary.rank_folders import rank_folders
from stepsight.system.messages import say


def find_captures(window: Path) -> list[Path]:
    """The lowest rank's come first."""
    captures = []
    for file in files_to_summarize([window]):
        with errors_naming(file):
            if (summary := stored_summary(file)) is not None:
                captures += _captures_of(summary, file.parent)
            else:
                _check_capture(file)
                captures.append(file)
    return captures


def nsight_command(capture: Path) -> list[str] | None:
    """The command that opens one of Nsight's files. None for a torch trace."""
    head = packed.head(capture, kinds.HEAD_BYTES)
    report = capture.absolute()  # So that it can't be taken for a flag.
    if report.suffix in (".gz", ".xz"):
        report = report.with_suffix("")
    if head.startswith(kinds.NSYS_EXPORT):
        report = report.with_suffix(".nsys-rep")
        if not report.exists():
            say(f"{capture} is an export. Nsight Systems needs its report, which is not beside it.")
        return ["nsys-ui", str(report)]
    if head.startswith(kinds.NSYS_REPORT):
        program = "nsys-ui"
    elif head.startswith(kinds.NCU_REPORT) or capture.suffix == ".ncu-repz":
        program = "ncu-ui"
    else:
        return None
    if not report.exists():
        say(f"unpack {capture} first.")
    return [program, str(report)]


def read_trace(capture: Path) -> bytes:
    """What Perfetto is given in place of a torch trace."""
    with errors_naming(capture):
        with capture.open("rb") as file:
            is_packed = file.peek().startswith(packed.MAGIC)
        if not is_packed:
            return for_perfetto(capture)
        with packed.unpacked(capture) as plain:
            return for_perfetto(plain)


def _captures_of(summary: Summary, folder: Path) -> list[Path]:
    """A summary names its capture, and ncu's reports. They lie beside it, or in each rank's folder."""
    of_ncu = [] if summary.ncu is None else summary.ncu.file.split(", ")
    names = dict.fromkeys(Path(name).name for name in (summary.source.file, *of_ncu))
    files = [each / name for each in (folder, *rank_folders(folder).values()) for name in names]
    if found := [file for file in files if file.is_file() and file.suffix != ".csv"]:
        for file in found:
            _check_capture(file)
        return found
    capture = summary.source.file
    if summary.source.max_disk_gb is None:
        raise StepsightError(f"its capture, {capture}, is not beside it, or has no timeline. Give a capture.")
    raise StepsightError(
        f"its capture, {capture}, is gone. The oldest are removed when an out_dir's captures pass max_disk_gb, which "
        f"was {summary.source.max_disk_gb:g}. Raise that, and record again. The window's report.html has a timeline."
    )


def _check_capture(file: Path) -> None:
    if file.exists() and not file.is_file():
        raise StepsightError("this is neither a regular file nor a folder. Give a window's folder or a capture.")
    head = packed.head(file, kinds.HEAD_BYTES)
    if head.startswith(kinds.NSYS_EXPORT) or file.suffix == ".ncu-repz":
        return
    if cause := kinds.mistaken_kind(head):
        raise StepsightError(cause)
    # Some of stepsight's own data can come before a trace's events, so any JSON is given a try.
    if not kinds.is_capture(file) and not head.lstrip().startswith((b"{", b"[")):
        raise StepsightError("it holds no timeline. Give a torch.profiler trace, an .nsys-rep or an .ncu-rep.")
