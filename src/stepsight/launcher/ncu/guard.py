"""Keeping the job going when the ncu that launched it is killed or hangs."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from stepsight.launcher.ncu import measurement
from stepsight.launcher.ncu.idle import IdleNcus
from stepsight.launcher.ncu.measurement import Measurement
from stepsight.launcher.ncu.process_tracker import ProcessTracker
from stepsight.launcher.ncu.window_server import WindowServer
from stepsight.system import processes
from stepsight.system.messages import warn
from stepsight.system.sockets import peer_pid

_LOOK_S = 0.2
_ANSWER_S = 0.01


class Guard:
    """`direct` is the measurement, where the ncu that launched the job makes it too."""

    def __init__(self, idle: IdleNcus, windows: WindowServer, direct: Measurement | None) -> None:
        self._idle, self._windows, self._direct = idle, windows, direct
        self._over = threading.Event()
        self._trackers: list[ProcessTracker] = []

    @contextmanager
    def watching(self, link: socket.socket, session: int) -> Iterator[None]:
        """For one run of the job. `link` leads to its supervisor, and `session` is ncu's."""
        supervisor = peer_pid(link)
        if tracker := ProcessTracker.of(supervisor):
            self._trackers.append(tracker)
        self._over.clear()
        thread = threading.Thread(target=self._watch, args=(_ancestors(supervisor, session), supervisor, tracker))
        thread.start()
        try:
            yield
        finally:
            self._over.set()
            thread.join()

    def close(self) -> None:
        """Call when ncu has ended."""
        for tracker in self._trackers:
            tracker.remove()

    def _watch(self, ncu: list[psutil.Process], supervisor: int, tracker: ProcessTracker | None) -> None:
        looks, said = 0, ""  # Looks are counted, not time, since a scheduler can suspend every process for hours.
        while "gone" not in (states := set(map(processes.state, ncu))):
            before, said = said, self._direct.output() if self._direct else ""
            awaited = "stopped" in states or self._is_measuring() or (tracker and tracker.has_unread_request())
            looks = looks + 1 if awaited and said == before else 0
            if looks * _LOOK_S > measurement.SILENCE_S:
                warn(f"ncu did nothing for {measurement.SILENCE_S} s, so the job goes on without it.")
                break
            if self._over.wait(_LOOK_S):
                return
        if self._direct is not None:
            self._direct.mark_lost(hung=looks * _LOOK_S > measurement.SILENCE_S)
        for process in ncu:  # Not the supervisor, which may hold the job's exit status.
            with suppress(psutil.Error):
                process.kill()
        processes.send(supervisor, signal.SIGCONT)
        self._stand_in(tracker)

    def _is_measuring(self) -> bool:
        direct = self._direct
        return direct is not None and (direct.is_halfway() or (self._windows.is_open and not direct.is_full()))

    def _stand_in(self, tracker: ProcessTracker | None) -> None:
        direct = self._direct
        with ExitStack() as running:
            if direct is not None:  # Otherwise this has gone on from the start.
                running.enter_context(self._idle.attaching(direct.connected))
            if tracker is not None:
                time.sleep(_LOOK_S)  # For ncu to die, and read no more requests.
                tracker.take_over()
                while not self._over.wait(_ANSWER_S):
                    tracker.answer_requests()
            self._over.wait()


def _ancestors(pid: int, session: int) -> list[psutil.Process]:
    """ncu's shell script, ncu itself and its helper."""
    with suppress(psutil.Error, OSError):
        return [parent for parent in psutil.Process(pid).parents() if os.getsid(parent.pid) == session]
    return []
