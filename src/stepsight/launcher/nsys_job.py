"""One job under `nsys launch`, from its start until nothing of the session is left."""

from __future__ import annotations

import json
import os
import secrets
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stepsight.capture.nsys import START_TIMEOUT_S, NsysSession
from stepsight.errors import StepsightError
from stepsight.launcher import processes, supervisor
from stepsight.launcher.signals import Forwarder, block_scheduler_signals, ignored_signals
from stepsight.messages import Warner, say
from stepsight.results import ANALYSIS_TIMEOUT_S, MAX_WORKERS, Results
from stepsight.settings import LAUNCH_VARIABLE
from stepsight.tools import gist, run_tool, tool_environment

_STRAGGLER_WAIT_S = 10  # Under Lightning's ddp, rank 0 exits without waiting for the others.
_SHUTDOWN_WAIT_S = 15


class NotLaunched(StepsightError):
    """nsys failed before the job had started, so the job can still be run without it."""


def launch_command(nsys: str, name: str) -> list[str]:
    options = [f"--session-new={name}", "--trace=cuda,nvtx", "--cuda-graph-trace=node", "--wait=primary"]
    return [nsys, "launch", *options, sys.executable, "-I", "-S", supervisor.__file__, name]


def run_under_nsys(nsys: str, program: str, command: list[str], flags: dict[str, Any]) -> int:
    """Run the job, and return its exit code: negative for a signal."""
    order = {"program": program, "command": command, "files": processes.inheritable_files()[: supervisor.MAX_FILES]}
    try:
        folder = tempfile.mkdtemp(prefix="stepsight-")
    except OSError as error:
        raise NotLaunched(f"there is no temporary folder for nsys: {error}.") from None
    # With TMPDIR here, whatever nsys leaves behind is private, and goes when the job ends.
    session = NsysSession(nsys, f"stepsight-{secrets.token_hex(8)}", folder, tool_environment() | {"TMPDIR": folder})
    processes.adopt_orphans(True)
    own: list[int] = []
    try:
        with _launch(session) as link:
            own = processes.with_argument(session.name)
            details = json.dumps({"flags": flags, "session": asdict(session)})
            code = _run_job(link, session, order | {"environment": {**os.environ, LAUNCH_VARIABLE: details}})
            with suppress(KeyboardInterrupt), Warner().attempt("finish the last window"):
                _finish_windows(session)
            with suppress(OSError):
                link.sendall(b".")  # Lets the supervisor end.
            return code
    finally:
        _shut_down(session, own)
        shutil.rmtree(folder, ignore_errors=True)
        processes.adopt_orphans(False)


def _launch(session: NsysSession) -> socket.socket:
    """Start nsys, and wait for the supervisor to call from inside it."""
    log = Path(session.folder, "nsys.log")
    try:
        with socket.socket(socket.AF_UNIX) as server, log.open("wb") as output:
            server.bind("\0" + session.name)
            server.listen()
            nsys = subprocess.Popen(
                launch_command(session.nsys, session.name),
                env=session.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=block_scheduler_signals,
            )
            for _ in range(START_TIMEOUT_S * 10):
                if select.select([server], [], [], 0.1)[0]:
                    link = server.accept()[0]
                    uid = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
                    if uid == os.geteuid():  # Any user can reach the socket, and the job's secrets go over it.
                        return link
                    link.close()
                elif nsys.poll() is not None:
                    raise NotLaunched(f"nsys could not launch the job: {gist(log.read_text(errors='replace'))}")
            processes.send(-nsys.pid, signal.SIGKILL)
    except OSError as error:
        raise NotLaunched(f"nsys could not be started: {error}.") from None
    raise NotLaunched(f"nsys did not launch the job within {START_TIMEOUT_S} s.")


def _run_job(link: socket.socket, session: NsysSession, order: dict[str, Any]) -> int:
    order |= {"nsys_environment": session.environment, "folder": session.folder, "ignored_signals": ignored_signals()}
    forwarder = Forwarder()
    try:
        with link.makefile("rb", buffering=0) as replies:
            try:
                socket.send_fds(link, [b"."], order["files"])
                link.sendall(json.dumps(order).encode() + b"\n")
                pid = int(replies.readline())
            except (OSError, ValueError):
                raise NotLaunched("the command could not be started under nsys.") from None
            forwarder.send_to(pid)
            code = _wait_for_job(pid, replies)
        if forwarder.terminated:  # Children that a dead shell left behind.
            processes.send(-pid, signal.SIGTERM)
        processes.wait_until(lambda: not processes.send(-pid, 0), _STRAGGLER_WAIT_S)
        return code
    finally:
        forwarder.remove()


def _wait_for_job(pid: int, replies: Any) -> int:
    ended: dict[int, int] = {}
    while not select.select([replies], [], [], 1)[0]:
        ended = processes.reap()
    with suppress(OSError, ValueError):
        return int(replies.readline())
    if pid in ended:
        return ended[pid]
    # The supervisor died with nsys, which makes the job this process's own child.
    while processes.send(pid, 0):
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        select.select([], [], [], 0.05)
    say("warning: nsys died, and the job's exit status was lost with it.")
    return 1


def _finish_windows(session: NsysSession) -> None:
    windows = session.windows()
    if not windows:
        say(
            "warning: no window was recorded. The job needs a Lightning Trainer or a stepsight.Profiler, more steps "
            "than --skip, and stepsight installed in its own Python environment."
        )

    def workers() -> list[int]:
        return [pid for window in windows[-MAX_WORKERS:] for pid in processes.with_argument(str(window.file))]

    if not processes.wait_until(lambda: not workers(), ANALYSIS_TIMEOUT_S):
        for pid in workers():
            processes.send(pid, signal.SIGKILL)
    results = Results(list, upload_raw=False, warner=Warner())
    for window in windows[: -1 if session.recording else None]:
        if window.raw is not None and window.raw.exists():  # Its worker died.
            results.submit(window)
    if session.recording:
        results.submit(replace(session.stop(), notes=["The job died inside this window."]))
    results.deliver(ANALYSIS_TIMEOUT_S)


def _shut_down(session: NsysSession, own: list[int]) -> None:
    """`own` are the session's processes. One that is ending has lost its arguments, but has yet to be reaped."""

    def gone() -> bool:
        return not processes.with_argument(session.name) and not any(processes.send(pid, 0) for pid in own)

    if not processes.wait_until(gone, _SHUTDOWN_WAIT_S if own else 1):
        with suppress(StepsightError):
            command = (session.nsys, "shutdown", f"--session={session.name}", "--kill=none")
            run_tool(*command, timeout=_SHUTDOWN_WAIT_S, env=session.environment)
        for pid in processes.with_argument(session.name):
            processes.send(pid, signal.SIGKILL)
        processes.wait_until(gone, 2)
    processes.reap()
