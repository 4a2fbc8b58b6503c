"""`stepsight dcgm`."""

from __future__ import annotations

import json as jsonlib
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from stepsight.live.dcgm_page import GpuFigures

dcgm = typer.Typer(help="Set up and read NVIDIA's dcgm-exporter.", no_args_is_help=True, rich_markup_mode=None)

_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dcgm.command()
def read(
    source: Annotated[
        str, typer.Argument(metavar="URL_OR_FILE", help="The exporter, such as localhost:9400, or its saved page.")
    ],
    json: _Json = False,
) -> None:
    """Show each GPU's tensor, SM and DRAM activity and PCIe traffic."""
    from stepsight.live.dcgm_page import read_page

    page = read_page(source)
    if json:
        print(jsonlib.dumps(asdict(page), indent=2))
        return
    for gpu in page.gpus:
        print(*map(_printable, _gpu_lines(gpu)), "", sep="\n")
    for note in page.notes:
        _item(note)


def _gpu_lines(gpu: GpuFigures) -> list[str]:
    from stepsight.live.dcgm_fields import FIELDS
    from stepsight.report.formats import NOT_MEASURED, as_pct, as_size

    def cell(figure: str) -> str:
        if (value := getattr(gpu, figure)) is None:
            return NOT_MEASURED
        if figure.endswith("_pct"):
            return f"{value:.2f}%" if 0 < value < 0.05 else as_pct(value)
        return f"{value:.0f} MHz" if figure.endswith("_mhz") else f"{as_size(value)}/s"

    mig = gpu.gpu_instance is not None and f"MIG instance {gpu.gpu_instance} {gpu.mig_profile or ''}".strip()
    title = (gpu.host, gpu.index is not None and f"GPU {gpu.index}", mig, gpu.name, gpu.uuid)
    return [
        ", ".join(part for part in title if part),
        *(f"  {each.title:<26}{cell(each.figure):>13}" for each in FIELDS),
    ]


def _item(text: str) -> None:
    wrapping = textwrap.TextWrapper(100, "  - ", "    ", break_long_words=False, break_on_hyphens=False)
    print(wrapping.fill(_printable(text)))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
