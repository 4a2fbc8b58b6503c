"""The program that nsys or ncu launches, in the job's place. As a bare script, it imports nothing of stepsight.

A report holds the environment, the command line and the output of whatever the tool launched. So the tool gets only
this script, and the job's own command, environment and open files come over a socket. The job is its child, and
inherits the tool's injection. It replies with the job's pid, and later with its exit code.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
import sys
import threading
from typing import Any

MAX_FILES = 250  # What one message can carry.


def _job_environment(spec: dict[str, Any]) -> dict[str, str]:
    """The job's own variables, and those that the tool added for its child."""
    if spec["tool"] == "ncu":  # Its injection changes the environment once this process has started.
        from_tool = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    else:
        with open("/proc/self/environ", "rb") as file:  # os.environ has Python's own locale changes.
            from_tool = dict(os.fsdecode(entry).split("=", 1) for entry in file.read().split(b"\0") if b"=" in entry)
    own: dict[str, str] = spec["environment"]
    added = {name: value for name, value in from_tool.items() if name not in spec["tool_environment"]}
    added.update(spec["overrides"])
    added.pop("LD_LIBRARY_PATH", None)  # nsys adds the system's CUDA folders, which would change what the job loads.
    if spec["tool"] == "ncu" and "LD_LIBRARY_PATH" in from_tool:
        added["LD_LIBRARY_PATH"] = from_tool["LD_LIBRARY_PATH"]
    if own.get("LD_PRELOAD") and "LD_PRELOAD" in added:
        added["LD_PRELOAD"] = f"{own['LD_PRELOAD']}:{added['LD_PRELOAD']}"
    return own | added


def _spawn(spec: dict[str, Any], received: list[int]) -> int:
    """Start the job in a process group of its own, with the `received` files under their original numbers."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            os.set_inheritable(int(name), False)
    above = max(spec["files"], default=0) + 1
    sources = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above) for fd in received]
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in spec["ignored_signals"] else signal.SIG_DFL)
    try:
        return os.posix_spawn(
            spec["program"],
            spec["command"],
            _job_environment(spec),
            file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(sources, spec["files"], strict=True)],
            setpgroup=0,
            setsigmask=(),
        )
    finally:
        # A scheduler signals every process, and this one has to outlive the job.
        for number in (signal.SIGPIPE, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in sources + received:
            os.close(fd)


def main(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect("\0" + address)
        received = socket.recv_fds(link, 1, MAX_FILES)[1]
        reader = link.makefile("rb")
        spec = json.loads(reader.readline())
        pid = _spawn(spec, received)

        def report_exit() -> None:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with contextlib.suppress(OSError):
                link.sendall(b"%d\n" % code)

        waiter = threading.Thread(target=report_exit)
        with contextlib.suppress(OSError):
            link.sendall(b"%d\n" % pid)
        waiter.start()
        with contextlib.suppress(OSError):
            if reader.read(1):  # Staying alive until then keeps the session open for the launcher to finish a window.
                return
        if waiter.is_alive():  # The launcher was killed outright, and that was meant for the job.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        waiter.join()


if __name__ == "__main__":
    main(sys.argv[1])
