"""How `stepsight trigger` reaches a process. A connection is the whole request, and waits until it is looked for."""

from __future__ import annotations

import os
import socket
import weakref
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from stepsight.system.forks import in_forked_children
from stepsight.system.sockets import bound, is_own

_MOST_AT_ONCE = 256


def _name(pid: int | str) -> str:
    """Containers can share their sockets' names and repeat a pid, so the process's start time is part of it."""
    started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return f"stepsight-trigger-{os.getpid() if pid == 'self' else pid}-{started}"


def send_trigger(pid: int) -> bool:
    """Leave a request, and say whether the process takes them. Raises PermissionError if it is another user's."""
    with socket.socket(socket.AF_UNIX) as link:
        link.setblocking(False)
        try:
            link.connect("\0" + _name(pid))
        except (FileNotFoundError, ProcessLookupError, ConnectionRefusedError):
            return False
        if not is_own(link):
            raise PermissionError
    return True


class TriggerSocket:
    """Where a process listens for `stepsight trigger`. It has one, for as long as a front end holds it."""

    _current: ClassVar[weakref.ref[TriggerSocket] | None] = None

    @classmethod
    def shared(cls) -> TriggerSocket:
        listener = cls._existing() or cls()
        cls._current = weakref.ref(listener)
        return listener

    @classmethod
    def _existing(cls) -> TriggerSocket | None:
        return None if cls._current is None else cls._current()

    def __init__(self) -> None:
        self._server = bound(_name("self"))
        self._server.setblocking(False)
        weakref.finalize(self, self._server.close)

    def take(self) -> bool:
        """Whether the process's owner has asked since the last call."""
        asked = False
        with suppress(OSError):
            for _ in range(_MOST_AT_ONCE):
                with self._server.accept()[0] as link:
                    asked = asked or is_own(link)
        return asked

    @classmethod
    def _leave_to_parent(cls) -> None:
        if listener := cls._existing():
            listener._server.close()
        cls._current = None


in_forked_children(TriggerSocket._leave_to_parent)
