"""`stepsight summarize`."""

from __future__ import annotations

import re
import sys
import tempfile
import time
from contextlib import redirect_stdout
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsight.cli.loading import lasting_imports
from stepsight.cli.output import check_page_path, print_result, write_page
from stepsight.errors import SettingsError, StepsightError
from stepsight.system.messages import say

if TYPE_CHECKING:
    from stepsight.trackers.store import Send


def summarize(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="An .nsys-rep, .sqlite, torch trace, .ncu-rep, ncu CSV, summary.json or window folder. "
            "Or a live-*.csv, to add to a tracker.",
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
    mlflow: Annotated[
        str | None, typer.Option(metavar="RUN_ID", help="Add the results to an MLflow run, or to a `new` one.")
    ] = None,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="DIR", help="Add the results to a TensorBoard run's folder.")
    ] = None,
    key_prefix: Annotated[
        str, typer.Option(metavar="PREFIX", help="What the keys in a tracker start with.")
    ] = "stepsight",
) -> None:
    """Summarize a capture. Nsight Compute's files are merged with each other, and into a timeline's summary."""
    with lasting_imports():
        from stepsight import api
        from stepsight.trackers.live_file import is_live_file, read_live_file

    if not re.fullmatch(r"[\w-]{1,40}(/[\w-]{1,40})?", key_prefix, re.ASCII):
        raise SettingsError("--key-prefix must be a word or two, such as stepsight or stepsight/test.")
    targets = (tensorboard, mlflow, wandb)
    logs = any(target is not None for target in targets)
    if live := next(filter(is_live_file, files), None):
        if len(files) > 1 or json or html or not logs:
            raise SettingsError(
                f"{live}: it holds live readings. Give it alone, with --wandb, --mlflow or --tensorboard."
            )
        _log(methodcaller("send_live", read_live_file(live)), key_prefix, targets)
        return

    check_page_path(html)
    summary = api.summarize(*files, whole=whole, step_range=step_range)
    print_result(summary, json)
    if html is not None:
        write_page(summary.to_html(), html)
    if logs:
        with tempfile.TemporaryDirectory(prefix="stepsight-") as scratch:
            (folder := Path(scratch, _window_name(files[0]))).mkdir()
            _log(methodcaller("send", summary, summary.save(folder)), key_prefix, targets)


def _log(send: Send, prefix: str, targets: tuple[str | None, ...]) -> None:
    """One tracker's failure doesn't keep the results from the others."""
    from stepsight.trackers.afterwards import log_to_folder, log_to_mlflow_run
    from stepsight.trackers.wandb.finished import log_to_finished_run

    failures = []
    with redirect_stdout(sys.stderr):
        for log, target in zip((log_to_folder, log_to_mlflow_run, log_to_finished_run), targets, strict=True):
            try:
                if target is not None:
                    say(log(target, send, prefix))
            except StepsightError as error:
                failures.append(str(error))
    if failures:
        raise StepsightError("\n".join(failures))


def _window_name(source: Path) -> str:
    """A window's folder keeps its name in MLflow, so that logging it again replaces it."""
    source = source.resolve()
    if source.is_dir():
        return source.name
    return source.parent.name if source.name == "summary.json" else f"{time.strftime('%Y%m%d-%H%M%S')}-{source.stem}"
