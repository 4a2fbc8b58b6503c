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
_HEADROOM = 100_000  # Objects. A look makes one for each frame.
_MOST_THRESHOLD = 2**31 - _HEADROOM  # A threshold is a C int.
_postponing = threading.RLock()


@contextmanager
def innermost_frames() -> Iterator[dict[int, FrameType]]:
    """By each thread's id. Follow `f_back` only inside the block, and wait for nothing there."""
    with _collections_postponed() if _COLLECTS_IN_A_LOOK else nullcontext():
        frames = sys._current_frames()
        try:
            yield frames
        finally:
            frames.clear()  # This frame is among them, and that cycle would keep the job's tensors alive.


@contextmanager
def _collections_postponed() -> Iterator[None]:
    """The job may run meanwhile. So this raises the threshold, since `gc.enable` could undo the job's `gc.disable`."""
    with _postponing:
        usual = gc.get_threshold()[0]
        if not 0 < usual < _MOST_THRESHOLD:  # The job has stopped the collections itself.
            yield
            return
        raised = usual + _HEADROOM
        try:
            gc.set_threshold(raised)
            yield
        finally:
            if gc.get_threshold()[0] == raised:  # Or else the job has set its own.
                gc.set_threshold(usual)


if _COLLECTS_IN_A_LOOK and hasattr(os, "register_at_fork"):  # A child would keep the lock and the raised threshold.
    os.register_at_fork(
        before=_postponing.acquire, after_in_parent=_postponing.release, after_in_child=_postponing.release
    )
