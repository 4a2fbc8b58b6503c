"""From a file to its summary."""

from __future__ import annotations

import os
import re
from pathlib import Path

from stepsight.analysis import analyse
from stepsight.errors import SettingsError, StepsightError
from stepsight.readers import read
from stepsight.summary import SUMMARY_FILE, Summary


def summarize(path: str | os.PathLike[str], *, whole: bool = False, step_range: str | None = None) -> Summary:
    """Summarize an .nsys-rep, an nsys .sqlite export or a torch trace, or open a stored summary or window folder.

    Args:
        whole: Count everything in the file, not only what was launched inside steps.
        step_range: A regular expression for the ranges that are steps, in a file with none that stepsight knows.

    Raises:
        StepsightError: The file can't be summarized. The message names the file, the cause and the remedy.
    """
    try:
        pattern = None if step_range is None else re.compile(step_range)
    except re.error as error:
        raise SettingsError(f"the step range {step_range!r} is not a regular expression: {error}.") from None
    file = Path(path).expanduser()
    try:
        if (file / SUMMARY_FILE).is_file():
            file /= SUMMARY_FILE
        content = read(file)
        if not isinstance(content, Summary):
            return analyse(content, os.fsencode(file.name).decode(errors="replace"), whole, pattern)
        if whole or pattern:
            raise StepsightError("a stored summary can't be counted again. Give the capture that it was made from.")
        return content
    except StepsightError as error:
        raise StepsightError(f"{file}: {error}") from None
    except OSError as error:
        raise StepsightError(f"{file}: {error.strerror or error}. Give the path of a readable capture.") from None
