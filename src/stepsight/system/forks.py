"""Forked processes: a DataLoader's workers, gunicorn's, and the ranks of `ddp_fork`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from stepsight.system.messages import attempt_quietly

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, in the flags of /proc/PID/stat.


def in_forked_children(undo: Callable[[], None]) -> None:
    """Have each forked child call `undo` first, to let go of something that stays with its parent."""

    def undo_quietly() -> None:
        with attempt_quietly("leave the parent's state behind after a fork"):
            undo()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=undo_quietly)


def at_worker_exit(call: Callable[[], None]) -> None:
    """If this process is one of `multiprocessing`'s, which skip `atexit`, have it call this as it ends."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, call, exitpriority=100)


def is_forked() -> bool:
    """Whether this process was forked with no exec. The kernel is asked, since that can precede `import stepsight`."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
