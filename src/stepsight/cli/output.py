"""Where a command's result and its output files go."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError
from stepsight.system.controls import with_json_escapes, without_controls

_CHECKED_CHARACTERS = 2**16


@contextmanager
def _ignoring_broken_pipe() -> Iterator[None]:
    """A reader that stops early, such as `head`, must not cost the page, the logging or the exit status."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.


def show(text: str, end: str = "\n") -> None:
    with _ignoring_broken_pipe():
        print(without_controls(text), end=end, flush=True)


def print_result(result: Any, json: bool) -> None:
    if not json:
        show(str(result))
        return
    with _ignoring_broken_pipe():
        sys.stdout.buffer.write(with_json_escapes(result.to_json()).encode())
        sys.stdout.flush()


def check_replaceable(target: Path, flag: str, kind: str, pattern: str) -> None:
    """Refuse an output's path if it holds anything but a file of that kind, in whose text `pattern` finds a match.

    The content decides, since a slip such as `--html *.json.gz` names a capture that is not among the inputs.
    """
    start = ""
    with writing(target, flag):
        if target.is_file():  # Not /dev/stdout.
            with target.open(encoding="utf-8-sig", errors="replace") as file:
                start = file.read(_CHECKED_CHARACTERS)
    if start and not re.search(pattern, start):
        raise StepsightError(f"{target}: {flag} would overwrite a file that is not {kind}. Give {flag} another name.")
    if target.name == "summary.json":  # Its window may still be being analysed.
        raise StepsightError(f"{target}: that name is for a window's summary. Give {flag} another name.")


def check_page_path(page: Path | None) -> None:
    if page is not None:
        check_replaceable(page, "--html", "an HTML page", r"\A\s*<")


def write_page(html: str, page: Path) -> None:
    with writing(page, "--html"):
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(html, "utf-8")


@contextmanager
def writing(target: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepsightError(f"{target}: {error.strerror}. Give {flag} a file that can be written.") from None
