"""`stepsight summarize`."""

from __future__ import annotations

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsight.cli.page import write_page
from stepsight.messages import say

if TYPE_CHECKING:
    from stepsight.summary import Summary


def summarize(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="An .nsys-rep, .sqlite, torch trace, .ncu-rep, ncu CSV, summary.json or window folder.",
        ),
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the summary as a page.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Count everything, not only the steps.")] = False,
    step_range: Annotated[
        str | None, typer.Option(metavar="REGEX", help="The ranges that are steps, where the file marks none.")
    ] = None,
    wandb: Annotated[
        str | None, typer.Option(metavar="ENTITY/PROJECT/RUN", help="Add the results to a finished W&B run.")
    ] = None,
) -> None:
    """Summarize a capture. Nsight Compute's files are merged with each other, and into a timeline's summary."""
    from stepsight import api

    summary = api.summarize(*files, whole=whole, step_range=step_range)
    if json:
        sys.stdout.buffer.write(summary.to_json().encode())
    else:
        print(summary)
    sys.stdout.flush()
    if html is not None:
        write_page(summary.to_html(), html, files)
    if wandb is not None:
        _log(summary, wandb)


def _log(summary: Summary, run_path: str) -> None:
    from stepsight.trackers.wandb_finished import log_to_finished_run

    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder, redirect_stdout(sys.stderr):
        say(log_to_finished_run(run_path, summary, summary.save(Path(folder))))
