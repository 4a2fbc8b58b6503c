"""`stepsight dcgm`: writes and checks dcgm-exporter's counters file, and reads its page."""

from __future__ import annotations

import json as jsonlib
import os
import shutil
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsight.cli.output import check_replaceable, show, writing
from stepsight.live.dcgm.fields import FIELDS
from stepsight.summary.formats import NOT_MEASURED, as_pct, as_size, printable
from stepsight.system.messages import say

if TYPE_CHECKING:
    from stepsight.live.dcgm.counters_file import Report
    from stepsight.live.dcgm.page import GpuFigures

dcgm = typer.Typer(help="Set up and read NVIDIA's dcgm-exporter.", no_args_is_help=True, rich_markup_mode=None)

_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dcgm.command()
def counters() -> None:
    """Print a counters file that turns on tensor, SM and DRAM activity and PCIe traffic."""
    from stepsight.live.dcgm import counters_file

    show(counters_file.counters(), end="")


@dcgm.command()
def check(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The CSV that dcgm-exporter gets with -f.")],
    fix: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write a corrected copy. Name FILE itself to replace it.")
    ] = None,
    json: _Json = False,
) -> None:
    """Say what is wrong with a counters file, or missing from it. Exits with 1 if it has a fault."""
    from stepsight.live.dcgm.counters_file import check_file

    report = check_file(file)
    if fix is not None:
        if os.path.realpath(fix) != os.path.realpath(file):
            check_replaceable(fix, "--fix", "a counters file", r"(?m)^DCGM_\w+,")
        _write(fix, report.mended)
    if json:
        problems = [problem._asdict() for problem in report.problems]
        show(jsonlib.dumps({"file": file, "ok": report.ok, "problems": problems, "missing": report.missing}, indent=2))
    else:
        _show_report(file, report, offer_fix=fix is None)
    if fix is not None:
        say(f"wrote the corrected file to {fix}")
    raise typer.Exit(0 if report.ok else 1)


@dcgm.command()
def read(
    source: Annotated[
        str, typer.Argument(metavar="URL_OR_FILE", help="The exporter, such as localhost:9400, or its saved page.")
    ],
    json: _Json = False,
) -> None:
    """Show each GPU's tensor, SM and DRAM activity and PCIe traffic."""
    from stepsight.live.dcgm.page import read_page

    page = read_page(source)
    if json:
        show(jsonlib.dumps(asdict(page), indent=2))
        return
    for gpu in page.gpus:
        show("\n".join(map(printable, _gpu_lines(gpu))), end="\n\n")
    for note in page.notes:
        _item(note)


def _write(target: Path, text: str) -> None:
    """A full disk must not cost the user the file that was there."""
    with writing(target, "--fix"):
        if target.exists() and not target.is_file():  # Such as /dev/stdout.
            target.write_bytes(text.encode())
            return
        real = target.resolve()
        draft = real.with_name(f".{real.name}.{os.getpid()}")
        try:
            draft.write_bytes(text.encode())
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def _show_report(file: str, report: Report, offer_fix: bool) -> None:
    lines_by_problem: dict[tuple[str, str], list[int]] = {}
    for problem in report.problems:
        lines = lines_by_problem.setdefault((problem.severity, problem.message), [])
        if problem.line:
            lines.append(problem.line)
    faults = [problem.severity for problem in report.problems].count("fault")
    verdict = {0: "no faults, and the profiling fields are on", 1: "1 fault"}.get(faults, f"{faults} faults")
    show(f"{file}: {verdict}.")
    for (severity, message), lines in sorted(lines_by_problem.items(), key=lambda item: item[0][0]):
        place = f", {'lines' if len(lines) > 1 else 'line'} {', '.join(map(str, lines))}" if lines else ""
        _item(f"{severity}{place}: {message}")
    if faults and offer_fix:
        show("Add --fix OUT to write a corrected copy.")


def _gpu_lines(gpu: GpuFigures) -> list[str]:
    def cell(figure: str) -> str:
        if (value := getattr(gpu, figure)) is None:
            return NOT_MEASURED
        if figure.endswith("_pct"):
            return f"{value:.2f}%" if 0 < value < 0.05 else as_pct(value)
        return f"{value:.0f} MHz" if figure.endswith("_mhz") else f"{as_size(value)}/s"

    title = [gpu.host]
    if gpu.index is not None:
        title.append(f"GPU {gpu.index}")
    if gpu.gpu_instance is not None:
        title.append(f"MIG instance {gpu.gpu_instance} {gpu.mig_profile or ''}".strip())
    if gpu.compute_instance is not None:
        title.append(f"compute instance {gpu.compute_instance}")
    title += [gpu.name, gpu.uuid]
    return [", ".join(filter(None, title)), *(f"  {each.title:<26}{cell(each.figure):>13}" for each in FIELDS)]


def _item(text: str) -> None:
    lines = textwrap.wrap(printable(text), 96, break_long_words=False, break_on_hyphens=False)
    show("  - " + "\n    ".join(lines))
