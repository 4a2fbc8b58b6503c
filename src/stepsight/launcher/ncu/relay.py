"""A loopback port that leads to one process's profiler socket.

ncu attaches only over TCP, and a process that waits for it on TCP listens on every interface, with no password. So
the job listens on a local socket, as under plain ncu, and this port is open only until ncu has connected.
"""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

from stepsight.errors import StepsightError

_CHUNK = 2**20


class Relay:
    """Forwards connections from `port`, on threads of its own. `unreachable` is set if the process isn't listening."""

    def __init__(self, pid: int) -> None:
        self.unreachable = False
        self._address = f"\0nv_target_process_{pid}"
        self._server, self._next_port = _two_ports()
        self.port: int = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Take no more connections. Those that are open go on until either side ends them."""
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self._next_port.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._forward, args=(self._server.accept()[0],), daemon=True).start()

    def _forward(self, ncu: socket.socket) -> None:
        with ncu, socket.socket(socket.AF_UNIX) as job:
            try:
                ncu.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                job.connect(self._address)
            except OSError:
                self.unreachable = True
                return
            back = threading.Thread(target=_copy, args=(job, ncu), daemon=True)
            back.start()
            _copy(ncu, job)
            back.join()


def _two_ports() -> tuple[socket.socket, socket.socket]:
    """ncu tries the next port too. Holding it keeps ncu from attaching to someone else's process there."""
    for _ in range(100):
        server, next_port = socket.create_server(("127.0.0.1", 0)), socket.socket()
        try:
            next_port.bind(("127.0.0.1", server.getsockname()[1] + 1))
            return server, next_port
        except (OSError, OverflowError):
            server.close()
            next_port.close()
    raise StepsightError("there are no two free loopback ports for ncu to attach through.")


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_CHUNK):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
