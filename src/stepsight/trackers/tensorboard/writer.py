"""Writing to a TensorBoard folder from stepsight's thread, while the job may close its own writer at any moment."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any


def is_closed(writer: Any) -> bool:
    """Whether it is a `SummaryWriter` after its `close`."""
    return getattr(writer, "all_writers", ()) is None


class FolderWriter:
    """Has a `SummaryWriter`'s methods. Each event goes to the job's writer while that is open, and else to another."""

    def __init__(self, jobs_writer: Any, other_writer: Callable[[], Any]) -> None:
        """`jobs_writer` is None if the job has none."""
        self._jobs_writer, self._other_writer = jobs_writer, other_writer

    def add_scalar(self, *args: Any) -> None:
        self._call("add_scalar", *args)

    def add_text(self, *args: Any) -> None:
        self._call("add_text", *args)

    def flush(self) -> None:
        self._call("flush")

    def _call(self, method: str, *args: Any) -> None:
        """A closed writer would open itself again, and with `purge_step` hide what the user has logged."""
        if self._jobs_writer is not None and not is_closed(self._jobs_writer):
            with suppress(OSError):  # The job is in the middle of closing it.
                getattr(self._jobs_writer, method)(*args)
                return
        self._jobs_writer = None  # So that `flush` reaches the writer that has the latest events.
        getattr(self._other_writer(), method)(*args)
