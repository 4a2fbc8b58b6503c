"""Looking at other threads' stacks."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

# Python 3.11 makes a frame's object when it is first asked for, and can start a collection as it does. The other
# thread may run meanwhile and free that frame, which crashes the process, or a finalizer may deadlock it.
_COLLECTS_IN_A_LOOK = sys.version_info[:2] == (3, 11)
_pausing = threading.RLock()


@contextmanager
def innermost_frames() -> Iterator[dict[int, FrameType]]:
    """By each thread's id. Follow `f_back` only inside the block, and wait for nothing there."""
    with _collector_paused() if _COLLECTS_IN_A_LOOK else nullcontext():
        frames = sys._current_frames()
        try:
            yield frames
        finally:
            frames.clear()  # This frame is among them, and that cycle would keep the job's tensors alive.


@contextmanager
def _collector_paused() -> Iterator[None]:
    with _pausing:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


if _COLLECTS_IN_A_LOOK and hasattr(os, "register_at_fork"):  # A child that was forked in a pause would never collect.
    os.register_at_fork(before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release)
