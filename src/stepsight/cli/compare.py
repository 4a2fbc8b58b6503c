"""`stepsight compare`: prints what changed between two runs, and can fail a CI job on a slowdown."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from stepsight.cli.loading import lasting_imports
from stepsight.cli.output import check_page_path, print_result, write_page
from stepsight.errors import StepsightError
from stepsight.system.messages import say


def compare(
    before: Annotated[
        Path,
        typer.Argument(metavar="BEFORE", help="The run before the change: a summary.json, window folder or capture."),
    ],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The run after the change.")],
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Write the comparison as an HTML page.")] = None,
    fail_if_slower: Annotated[
        float | None, typer.Option(metavar="PCT", help="Exit with 1 if the step is over PCT percent slower.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Count everything, not only the steps.")] = False,
    step_range: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Count ranges whose names match as steps, if a file marks none.")
    ] = None,
) -> None:
    """Compare two runs. Says what changed per step, and whether it is more than noise."""
    with lasting_imports():
        from stepsight import api

    check_page_path(html)
    comparison = api.compare(before, after, whole=whole, step_range=step_range, fail_if_slower=fail_if_slower)
    print_result(comparison, json)
    if html is not None:
        write_page(comparison.to_html(), html)
    if (gate := comparison.gate) is None or gate.passed:
        return
    if gate.passed is None:
        raise StepsightError(f"{before} against {after}: {gate.message}")
    if json:  # The text has said so already.
        say(f"the gate failed: {gate.message}")
    raise typer.Exit(1)
