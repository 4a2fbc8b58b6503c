"""Reading an `.ncu-rep` through `ncu --import`, one page after another."""

from __future__ import annotations

import csv
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.readers.ncu import metrics
from stepsight.readers.ncu.export import parse_csv
from stepsight.readers.ncu.launches import Counters
from stepsight.system.progress import Progress
from stepsight.system.tools import find_tool, known_options, tool_environment


def import_report(path: Path) -> Counters:
    try:
        ncu = find_tool("ncu")
    except StepsightError as error:
        raise StepsightError(
            f"NVIDIA's ncu-report package is missing or can't read this report, and {error} Or give a CSV export."
        ) from None
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        report = Path(folder, "report.ncu-repz" if path.suffix == ".ncu-repz" else "report.ncu-rep")
        report.symlink_to(path.resolve())  # ncu goes by the file's extension.
        command = [ncu, "--import", str(report), "--csv", "--print-units=base"]
        command += known_options(ncu, "--config-file=off", "--rename-kernels=off")
        try:
            counters = parse_csv(_counted(_output([*command, "--page", "raw"]))) or Counters()
        except StepsightError as error:
            raise StepsightError(
                f"ncu could not import it. It may be cut short, or come from a newer ncu: {error}"
            ) from None
        with suppress(StepsightError):  # With no section in the report, this page is empty.
            details = parse_csv(_output([*command, "--page", "details"])) or Counters()
            if len(details.launches) == len(counters.launches):
                for launch, detailed in zip(counters.launches, details.launches, strict=True):
                    launch.advice = detailed.advice
        if any(metrics.SAMPLES in launch.metrics for launch in counters.launches):
            _add_samples(counters, _output([*command, "--page", "source", "--print-source", "cuda,sass"]))
    return counters


def _output(command: list[str]) -> Iterator[str]:
    with subprocess.Popen(
        command,
        env=tool_environment() | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as ncu:
        for line in ncu.stdout or ():  # Source text from Windows brings carriage returns into cells.
            yield line.decode(errors="replace").replace("\r", "")


def _counted(lines: Iterable[str]) -> Iterator[str]:
    with Progress("importing") as progress:
        for launches, line in enumerate(lines, -1):  # Two lines of header come first.
            progress.update(max(launches, 0), None)
            yield line


def _add_samples(counters: Counters, lines: Iterable[str]) -> None:
    """Each source file of each launch has its own table. Counted from the right, as source text has bare quotes."""
    file, name, from_end = "", "", 0
    for line in lines:
        with suppress(csv.Error, IndexError, ValueError):
            cells = next(csv.reader([line]))
            if cells[0] == "File Path":
                file = cells[1]
            elif cells[0] == "Function Name":
                name = cells[1]
            elif cells[0] == "Line No":
                from_end = cells.index("# Samples") - len(cells)
            elif from_end and (samples := int(cells[from_end])):
                counters.samples[name][file, int(cells[0]), cells[1].strip() or None] += samples
