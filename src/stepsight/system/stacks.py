"""Looking at other threads' stacks."""

from __future__ import annotations

import gc
import os
import sys
import threading
from types import FrameType

# These versions can start a collection while they list the threads, under a lock that a finalizer may need.
_CAN_DEADLOCK = (3, 11) <= sys.version_info < (3, 11, 9)
_collector_paused = threading.RLock()


def innermost_frames() -> dict[int, FrameType]:
    """By each thread's id."""
    if not _CAN_DEADLOCK:
        return sys._current_frames()
    with _collector_paused:
        if not gc.isenabled():
            return sys._current_frames()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            gc.enable()


if _CAN_DEADLOCK and hasattr(os, "register_at_fork"):  # A child that was forked in that pause would never collect.
    os.register_at_fork(
        before=_collector_paused.acquire,
        after_in_parent=_collector_paused.release,
        after_in_child=_collector_paused.release,
    )
