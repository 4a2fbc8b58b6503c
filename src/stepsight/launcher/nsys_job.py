"""One job under `nsys launch`, from its start until nothing of the session is left."""

from __future__ import annotations

import secrets
import signal
import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from stepsight.capture.external import tool_attached
from stepsight.capture.nsys import START_TIMEOUT_S, NsysSession
from stepsight.capture.team import NOT_CHOSEN
from stepsight.errors import StepsightError
from stepsight.launcher import processes
from stepsight.launcher.job import (
    NO_WINDOW,
    Ending,
    Job,
    NotLaunched,
    await_supervisor,
    listen,
    release,
    run_job,
    start_tool,
    supervisor_command,
)
from stepsight.messages import Warner, say
from stepsight.results import ANALYSIS_TIMEOUT_S, MAX_WORKERS, Results
from stepsight.settings import DEFAULTS
from stepsight.tools import LIBDW_HINT, find_tool, gist, run_tool, tool_environment

_SHUTDOWN_WAIT_S = 15


def working_nsys() -> str:
    """Find nsys, and rule out the faults that would otherwise show only after the window."""
    if tool_attached():
        raise NotLaunched("a profiler is attached already, so stepsight starts no nsys of its own.")
    try:
        nsys = find_tool("nsys")
        importers = Path(nsys).resolve().parent.parent.glob("*/QdstrmImporter")
        if any("libdw" in run_tool(str(importer), "--version", timeout=30).stdout for importer in importers):
            raise StepsightError(LIBDW_HINT)
    except StepsightError as error:
        raise NotLaunched(str(error)) from None
    return nsys


def launch_command(nsys: str, name: str) -> list[str]:
    options = [f"--session-new={name}", "--trace=cuda,nvtx", "--cuda-graph-trace=node", "--wait=primary"]
    return [nsys, "launch", *options, *supervisor_command(name)]


def run_under_nsys(nsys: str, job: Job) -> tuple[Ending, list[Path]]:
    """Run the job. Return how it ended, and its windows' folders."""
    folder = job.details["folder"]
    # With TMPDIR here, whatever nsys leaves behind is private, and goes when the job ends.
    session = NsysSession(nsys, f"stepsight-{secrets.token_hex(8)}", folder, tool_environment() | {"TMPDIR": folder})
    processes.adopt_orphans(True)
    own: list[int] = []
    try:
        with _launch(session) as link:
            own = processes.with_argument(session.name)
            ending = run_job(link, job.given(session=asdict(session)), "nsys", session.environment)
            with suppress(KeyboardInterrupt), Warner().attempt("finish the last window"):
                _finish_windows(session)
            release(link)
            return ending, [window.file.parent for window in session.windows()]
    finally:
        _shut_down(session, own)
        processes.adopt_orphans(False)


def _launch(session: NsysSession) -> socket.socket:
    log, began = Path(session.folder, "nsys.log"), time.monotonic()
    with listen(session.name) as server:
        nsys = start_tool(launch_command(session.nsys, session.name), session.environment, log)
        if link := await_supervisor(server, nsys, START_TIMEOUT_S):
            return link
    if time.monotonic() - began >= START_TIMEOUT_S:
        raise NotLaunched(f"nsys did not launch the job within {START_TIMEOUT_S} s.")
    raise NotLaunched(f"nsys could not launch the job: {gist(log.read_text(errors='replace'))}")


def _finish_windows(session: NsysSession) -> None:
    windows = session.windows()
    if not windows and not Path(session.folder, NOT_CHOSEN).exists():
        say(f"warning: {NO_WINDOW}")

    def workers() -> list[int]:
        return [pid for window in windows[-MAX_WORKERS:] for pid in processes.with_argument(str(window.file))]

    if not processes.wait_until(lambda: not workers(), ANALYSIS_TIMEOUT_S):
        for pid in workers():
            processes.send(pid, signal.SIGKILL)
    results = Results(list, replace(DEFAULTS, max_disk_gb=None), Warner())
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
