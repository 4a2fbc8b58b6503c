"""Keeps a signal from being lost in a callback of the garbage collector.

A signal that comes during a collection has its handler run in the next Python code, which is the callback. Python
ignores whatever a callback raises, so Ctrl-C, or a handler's `sys.exit()`, would do nothing.
"""

from __future__ import annotations

import _thread
import signal
import sys
import traceback
from types import CodeType


class SignalRescue:
    """Between `start` and `stop`, a signal whose handler raised inside `callback` is delivered again."""

    def __init__(self, callback: CodeType) -> None:
        self._callback = callback
        self._next_hook = sys.unraisablehook

    def start(self) -> None:
        self._next_hook, sys.unraisablehook = sys.unraisablehook, self._on_ignored

    def stop(self) -> None:
        if sys.unraisablehook == self._on_ignored:
            sys.unraisablehook = self._next_hook

    def _on_ignored(self, ignored: sys.UnraisableHookArgs) -> None:
        stack = [frame.f_code for frame, _ in traceback.walk_tb(ignored.exc_traceback)]
        if self._callback in stack and (number := _signal_that_raised(ignored.exc_type, stack)):
            # From another thread, which gets its turn once this one has left the collection.
            _thread.start_new_thread(_thread.interrupt_main, (number,))
        else:
            self._next_hook(ignored)


def _signal_that_raised(error: type[BaseException], stack: list[CodeType]) -> signal.Signals | None:
    for number in signal.Signals:
        if getattr(signal.getsignal(number), "__code__", None) in stack:
            return number
    return signal.SIGINT if issubclass(error, KeyboardInterrupt) else None
