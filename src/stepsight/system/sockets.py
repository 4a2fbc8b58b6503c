"""Linux's abstract sockets. They have no port and leave no file, but any user can connect to one."""

from __future__ import annotations

import os
import socket
import struct


def bound(name: str) -> socket.socket:
    """A socket that listens under this name."""
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind("\0" + name)
        server.listen()
    except OSError:
        server.close()
        raise
    return server


def is_own(link: socket.socket) -> bool:
    """Whether the other end belongs to this process's user."""
    return _peer(link)[1] == os.geteuid()


def peer_pid(link: socket.socket) -> int:
    return _peer(link)[0]


def _peer(link: socket.socket) -> tuple[int, ...]:
    """The pid, user id and group id of the other end."""
    return struct.unpack("3I", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
