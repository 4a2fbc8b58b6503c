"""`stepsight summarize`: shows a capture's summary, and can add it to a tracker's run."""

from __future__ import annotations

import re
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsight.cli.loading import lasting_imports
from stepsight.cli.output import check_page_path, print_result, write_page
from stepsight.errors import SettingsError, StepsightError
from stepsight.system.messages import say

if TYPE_CHECKING:
    from stepsight.trackers.base import Send


def summarize(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="An .nsys-rep, .sqlite, torch trace, .ncu-rep, ncu CSV, summary.json, window folder, out_dir or "
            "folder of ranks' traces. Or a live-*.csv, to add to a tracker.",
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
        from stepsight.live.history import is_live_file, read_live_file
        from stepsight.readers.paths import latest_window

    if not re.fullmatch(r"[\w-]{1,40}(/[\w-]{1,40})?", key_prefix, re.ASCII):
        raise SettingsError("--key-prefix must be a word or two, such as stepsight or stepsight/test.")
    flags = {"tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb}
    targets = {name: target for name, target in flags.items() if target is not None}
    if live := next(filter(is_live_file, files), None):
        if len(files) > 1 or json or html or not targets:
            raise SettingsError(
                f"{live}: it holds live readings. Give it alone, with --wandb, --mlflow or --tensorboard."
            )
        readings = read_live_file(live)
        _log(lambda tracker: tracker.send_live(readings), key_prefix, targets)
        return

    check_page_path(html)
    files = [latest_window(file) for file in files]
    summary = api.summarize(*files, whole=whole, step_range=step_range)
    print_result(summary, json)
    if html is not None:
        write_page(summary.to_html(), html)
    if targets:
        with tempfile.TemporaryDirectory(prefix="stepsight-") as scratch:
            folder = Path(scratch, _window_name(files[0]))
            folder.mkdir()
            saved = summary.save(folder)
            _log(lambda tracker: tracker.send(summary, saved), key_prefix, targets)


def _log(send: Send, prefix: str, targets: dict[str, str]) -> None:
    """One tracker's failure doesn't keep the results from the others."""
    from stepsight.trackers.base import Context
    from stepsight.trackers.mlflow import add_to_run
    from stepsight.trackers.tensorboard.tracker import add_to_folder
    from stepsight.trackers.wandb.tracker import add_to_finished_run

    add_to = {"tensorboard": add_to_folder, "mlflow": add_to_run, "wandb": add_to_finished_run}
    failures = []
    with redirect_stdout(sys.stderr):
        for name, target in targets.items():
            try:
                say(add_to[name](target, send, Context(prefix=prefix, job_has_ended=True)))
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
