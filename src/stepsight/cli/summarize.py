"""`stepsight summarize`: shows a capture's summary or a whole run's account, and can add it to a tracker's run."""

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
from stepsight.cli.output import check_page_path, print_result, show, write_page
from stepsight.errors import SettingsError, StepsightError
from stepsight.system.messages import say, warn

if TYPE_CHECKING:
    from stepsight.summary.run import Run
    from stepsight.trackers.base import BaseTracker, Send


def summarize(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="An .nsys-rep, .sqlite, torch trace, .ncu-rep, ncu CSV, summary.json, window folder, out_dir or "
            "folder of ranks' traces. Or a run-*.json. Or a live-*.csv, to add to a tracker.",
        ),
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the summary as an HTML page.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Count everything, not only the steps.")] = False,
    step_range: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Count ranges whose names match as steps, if the file marks none."),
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
        str, typer.Option(metavar="PREFIX", help="The prefix of the keys that are logged to a tracker.")
    ] = "stepsight",
) -> None:
    """Summarize a capture. Nsight Compute's files are merged with each other, and into a timeline's summary."""
    with lasting_imports():
        from stepsight import api
        from stepsight.live.history import is_live_file, read_live_file
        from stepsight.readers.paths import holds_a_window, latest_run, latest_window
        from stepsight.report.run import run_text
        from stepsight.summary.run import is_run_file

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

    run_file = latest_run(files[0]) if len(files) == 1 else None
    if run_file and not holds_a_window(files[0]):
        files = [run_file]
    if all(map(is_run_file, files)):
        if html:
            raise SettingsError(f"{files[0]}: a whole run has no HTML page. Leave out --html, or give a window.")
        if len(files) > 1 and (json or targets):
            raise SettingsError(f"these are {len(files)} runs, and --json or a tracker takes one. Give one of them.")
        runs = [_load_run(file) for file in files]
        if json:
            print_result(runs[0], json)
        else:
            show("\n\n".join(map(run_text, runs)))
        _log(lambda tracker: tracker.send_run(runs[0]), key_prefix, targets)
        return

    check_page_path(html)
    files = [latest_window(file) for file in files]
    summary = api.summarize(*files, whole=whole, step_range=step_range)
    print_result(summary, json)
    run = _run_beside_window(run_file)
    if run and not json:
        show(f"\n{run_text(run)}")
    if html is not None:
        write_page(summary.to_html(), html)
    if targets:
        with tempfile.TemporaryDirectory(prefix="stepsight-") as scratch:
            saved = summary.save(Path(scratch, _window_name(files[0])))

            def send(tracker: BaseTracker) -> None:
                tracker.send(summary, saved)
                if run:
                    tracker.send_run(run)

            _log(send, key_prefix, targets)


def _load_run(file: Path) -> Run:
    from stepsight.readers.paths import errors_naming
    from stepsight.summary.run import Run

    with errors_naming(file):
        return Run.load(file)


def _run_beside_window(file: Path | None) -> Run | None:
    """A damaged file doesn't cost the window."""
    try:
        return None if file is None else _load_run(file)
    except StepsightError as error:
        warn(str(error))
        return None


def _log(send: Send, prefix: str, targets: dict[str, str]) -> None:
    """One tracker's failure doesn't keep the results from the others."""
    if not targets:
        return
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
