"""Having the main thread make a call between two of its bytecodes, as it would run a signal handler."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable

_wanted: deque[Callable[[], object]] = deque(maxlen=1)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _make_call(_: object) -> int:
    if _wanted:
        _wanted.pop()()
    return 0


def call_soon(function: Callable[[], object]) -> None:
    """Any thread may ask. The call takes the place of one that has not been made yet."""
    _wanted.append(function)
    ctypes.pythonapi.Py_AddPendingCall(_make_call, None)


def cancel() -> None:
    _wanted.clear()
