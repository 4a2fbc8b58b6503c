"""One nsys session for all the ranks that a launcher started. The first at a window starts it, and the others join."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import IO

from stepsight.capture.backend import Recorded
from stepsight.capture.nsys import after_lock
from stepsight.capture.nsys.backend import START_TIMEOUT_S, NsysBackend
from stepsight.errors import StepsightError
from stepsight.summary.rank_folders import rank_of
from stepsight.system.forks import in_forked_children
from stepsight.system.polling import wait_until

_LEAVE_WAIT_S = 20  # For the other ranks to end their windows. It is spent beside the job.


class SharedNsysBackend(NsysBackend):
    """One rank's part in a window.

    The first rank takes the session's lock, starts nsys and later stops it. Each rank that joins holds a shared lock
    on another file until its window ends, and `nsys stop` waits for those.
    """

    _rank_lock: IO[bytes] | None = None

    def start(self, folder: Path) -> None:
        self._window = folder if rank_of(folder) is None else folder.parent  # A triggered window is rank zero's alone.
        timeout_s = 0 if NsysBackend._hung else START_TIMEOUT_S
        if not wait_until(lambda: self._join() or self.take_turn(), timeout_s, interval_s=0.01):
            NsysBackend._hung = True
            raise StepsightError("another rank is holding nsys, or nsys has stopped answering.")
        if SharedNsysBackend._rank_lock is None:  # This rank is the first.
            super().start(folder)
        else:
            self.end_turn()

    def _stop_session(self) -> Recorded | None:
        if SharedNsysBackend._rank_lock is not None:
            SharedNsysBackend._leave()
            if not (self._lock_session() and self._is_recording()):  # Or else the rank that started it has died.
                return None
        return self._stop(
            sys.executable, "-I", "-S", after_lock.__file__, str(self._ranks_lock_file), str(_LEAVE_WAIT_S)
        )

    @property
    def _ranks_lock_file(self) -> Path:
        return Path(self._session.folder, "ranks.lock")

    def _is_recording(self) -> bool:
        return self._session.recording and self._session.windows()[-1].file.parent.parent == self._window

    def _join(self) -> bool:
        """Join if nsys is recording this window. The lock comes first, so that nsys can't stop after the check."""
        import fcntl

        SharedNsysBackend._rank_lock = self._ranks_lock_file.open("ab+")
        fcntl.flock(SharedNsysBackend._rank_lock, fcntl.LOCK_SH)
        joined = self._is_recording()
        if not joined:
            SharedNsysBackend._leave()
        return joined

    @classmethod
    def _leave(cls) -> None:
        if cls._rank_lock is not None:
            cls._rank_lock.close()
            cls._rank_lock = None


in_forked_children(SharedNsysBackend._leave)
