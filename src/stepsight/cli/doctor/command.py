"""The `stepsight doctor` command, which prints each check as it finishes."""

from __future__ import annotations

import textwrap

import typer

from stepsight.cli.output import show


def doctor() -> None:
    """Check the GPU, the tools and the tracker. Exits with 1 if something that is installed doesn't work."""
    from stepsight.cli.doctor.checks import run_checks

    status = 0
    for check in run_checks():
        if check.status == "fail":
            status = 1
        _row(f"{check.status:<6}{check.name:<14}", check.found)
        if check.remedy:
            _row(" " * 20, f"Remedy: {check.remedy}")
    raise typer.Exit(status)


def _row(label: str, text: str) -> None:
    lines = textwrap.wrap(text, 90, break_long_words=False, break_on_hyphens=False)
    show(label + ("\n" + " " * len(label)).join(lines))
