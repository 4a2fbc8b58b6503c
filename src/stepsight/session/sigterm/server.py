"""Saving a server's window from SIGTERM.

A server has a handler of its own, and may never reach Python's exit handlers: uvicorn shuts down, then raises the
signal again. So the window is saved before the server's handler is called.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import signal
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from stepsight.session.sigterm.guard import SigtermGuard, on_main_thread
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import attempt_quietly

HANDLER_DELAY_S = 10  # The longest that the server's own handler is kept waiting.
_SIGACTION_BYTES = 256  # Room for a `struct sigaction` on any system.

_for_main_thread: deque[Callable[[], None]] = deque()


class ServerSigtermGuard(SigtermGuard):
    """Goes in front of the server's handler, where there is one. Any thread can call `set_wanted`."""

    _wanted = False

    def set_wanted(self, wanted: bool) -> None:
        changed, self._wanted = wanted != self._wanted, wanted
        if on_main_thread():
            self._apply()
        elif changed:
            _for_main_thread.append(self._apply)
            ctypes.pythonapi.Py_AddPendingCall(_run_on_main_thread, None)

    def _apply(self) -> None:
        super().set_wanted(self._wanted)

    def _install(self) -> None:
        if callable(theirs := signal.getsignal(signal.SIGTERM)):
            self._put_in_place(functools.partial(self._save_then_call, theirs))
        else:
            super()._install()

    def _set_handler(self, handler: Any) -> None:
        """`signal.signal` would also undo the server's `siginterrupt(False)`, which lets its system calls resume."""
        if not self.job_has_handler:
            super()._set_handler(handler)
            return
        libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
        libc.sigaction(signal.SIGTERM, None, action)
        super()._set_handler(handler)
        libc.sigaction(signal.SIGTERM, action, None)

    def _save_then_call(self, theirs: Callable[..., object], number: int, frame: FrameType | None) -> None:
        with attempt_quietly("save the window at SIGTERM"):
            if SigtermGuard.current is self and not self._ending:
                self._ending = True
                saving = threading.Thread(target=self._save, name="stepsight-sigterm", daemon=True)
                saving.start()
                saving.join(HANDLER_DELAY_S)
                self._remove()
        theirs(number, frame)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _run_on_main_thread(_: object) -> int:
    """Python calls this between two bytecodes of the main thread. A server's calls may all be on other threads."""
    try:
        while _for_main_thread:
            with attempt_quietly("set the SIGTERM handler"):
                _for_main_thread.popleft()()
    except KeyboardInterrupt:  # It can't pass through ctypes.
        _thread.interrupt_main()
    return 0


in_forked_children(_for_main_thread.clear)
