"""What stepsight tells the user, on standard error.

The `warnings` module is avoided because `-W error` would turn a profiling fault into the job's exception.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepsight.errors import describe


def say(text: str) -> None:
    write(f"stepsight: {text}\n")


def write(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # The stream may be full, closed or None.
        sys.stderr.write(text)
        sys.stderr.flush()


class Warner:
    """Gives each kind of warning once."""

    def __init__(self, job_goes_on: bool = True) -> None:
        self._job_goes_on = job_goes_on
        self._given: set[str] = set()

    def warn(self, text: str, kind: str | None = None) -> None:
        if (kind or text) not in self._given:
            self._given.add(kind or text)
            say(f"warning: {text}")

    def failed(self, action: str, error: Exception) -> None:
        cause = describe(error)
        self.warn(f"could not {action}{', and the job goes on' * self._job_goes_on}. {cause}", kind=action)

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """Keep a failure of the block away from the job."""
        try:
            yield
        except Exception as error:
            self.failed(action, error)
