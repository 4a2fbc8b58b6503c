"""A progress bar on standard error: redrawn on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from stepsight.system.messages import say, write

_WIDTH = 24
_QUIET_S = 1.0  # Quick work shows no bar.
_REDRAW_S, _LINE_S = 0.1, 5.0


class Progress:
    """Shows a count as it grows. Use it from one thread, as a context manager."""

    def __init__(self, label: str, unit: str = "launches", *, redraw: bool = True) -> None:
        """`redraw` is off where another process writes to the same terminal."""
        self._label, self._unit = label, unit
        self._redraw = False
        with suppress(AttributeError, ValueError):
            self._redraw = redraw and sys.stderr.isatty()
        self._started_at = time.monotonic()
        self._due = self._started_at + _QUIET_S
        self._latest: tuple[int, int | None] | None = None
        self._shown: tuple[int, int | None] | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown is not None:
            self._show()
            if self._redraw:
                write("\n")

    def update(self, done: int, total: int | None) -> None:
        self._latest = (done, total)
        if time.monotonic() >= self._due:
            self._show()

    def _show(self) -> None:
        if self._latest is None or self._latest == self._shown:
            return
        done, total = self._shown = self._latest
        self._due = time.monotonic() + (_REDRAW_S if self._redraw else _LINE_S)
        count = str(done)
        if total:
            bar = "#" * min(_WIDTH * done // total, _WIDTH)
            count = f"[{bar.ljust(_WIDTH, '.')}] {done}/{total}"
        text = f"{self._label} {count} {self._unit}, {time.monotonic() - self._started_at:.0f} s"
        if self._redraw:
            write(f"\rstepsight: {text}")
        else:
            say(text)
