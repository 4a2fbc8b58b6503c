"""One job under `nsys launch`, from its start until nothing of the session is left."""

from __future__ import annotations

import re
import secrets
import shlex
import signal
import socket
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from stepsight.capture.backend import Recorded
from stepsight.capture.external import tool_attached
from stepsight.capture.files import remove_fragments, remove_if_empty
from stepsight.capture.nsys.backend import ROOM_MIB, START_TIMEOUT_S, NsysSession
from stepsight.config.launch import Launch, NsysLaunch
from stepsight.config.settings import Settings
from stepsight.errors import StepsightError
from stepsight.launcher.job import Ending, Job, NotLaunched
from stepsight.launcher.nsys_injection import removable_injection
from stepsight.launcher.running import await_supervisor, listen, release, run_job, start_tool, supervisor_command
from stepsight.session.results import ANALYSIS_TIMEOUT_S, MAX_WORKERS, Results, show
from stepsight.system import processes
from stepsight.system.messages import Warner, say
from stepsight.system.polling import wait_until
from stepsight.system.sockets import peer_pid
from stepsight.system.tools import LIBDW_HINT, error_sentence, find_tool, run_tool, tool_environment
from stepsight.system.versions import too_old

_SHUTDOWN_WAIT_S = 15


def working_nsys() -> str:
    """Find nsys, and rule out the faults that would otherwise show only after the window."""
    if tool_attached(Launch()):
        raise NotLaunched("a profiler is attached already, so stepsight starts no nsys of its own.")
    try:
        nsys = find_tool("nsys")
        version = re.search(r"\d{4}\.\d[\d.]*", run_tool(nsys, "--version", timeout=START_TIMEOUT_S).stdout)
        if version and (old := too_old("nsys", version[0])):  # It would record no steps.
            raise StepsightError(f"{old} Set STEPSIGHT_NSYS to a newer one.")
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
    # With TMPDIR here, whatever nsys leaves behind is private, and goes when the job ends.
    environment = tool_environment() | {"TMPDIR": job.folder}
    session = NsysSession(nsys, name=f"stepsight-{secrets.token_hex(8)}", folder=job.folder, environment=environment)
    try:
        session.check_room()
    except StepsightError as error:
        raise NotLaunched(str(error)) from None
    job = job.with_launch(nsys=NsysLaunch(nsys, session.name, session.environment))
    own: list[int] = []
    try:
        with _launch(session) as link:
            own = processes.with_argument(session.name)
            with removable_injection(peer_pid(link), own) as injection:
                with _stopping_before_disk_fills(session):
                    ending = run_job(link, job, tool="nsys", given_to_tool=session.environment, overrides=injection)
                with suppress(KeyboardInterrupt), Warner().attempt("finish the last window"):
                    _finish_windows(session)
            release(link)
            return ending, [window.file.parent for window in session.windows()]
    finally:
        _shut_down(session, own)


def _launch(session: NsysSession) -> socket.socket:
    """Start nsys, and return the connection to the supervisor that it launches."""
    log = Path(session.folder, "nsys.log")
    began = time.monotonic()
    with listen(session.name) as server:
        nsys = start_tool(launch_command(session.nsys, session.name), session.environment, log)
        if link := await_supervisor(server, nsys, START_TIMEOUT_S):
            return link
    if time.monotonic() - began >= START_TIMEOUT_S:
        raise NotLaunched(f"nsys did not launch the job within {START_TIMEOUT_S} s.")
    raise NotLaunched(f"nsys could not launch the job: {error_sentence(log.read_text(errors='replace'))}")


def _stopping_before_disk_fills(session: NsysSession) -> AbstractContextManager[None]:
    """Stop nsys before its disk fills. It may be recording with no window open, if an earlier stop hung."""
    warner = Warner()
    windows_stopped = 0

    def check_disk() -> None:
        nonlocal windows_stopped
        with suppress(OSError, StepsightError):
            if session.free_mib < ROOM_MIB // 2 and windows_stopped < (started := len(session.windows())):
                windows_stopped = started
                cut_short = session.recording
                Path(session.folder, "recording").unlink(missing_ok=True)
                command = (session.nsys, "stop", f"--session={session.name}")
                run_tool(*command, timeout=START_TIMEOUT_S, env=session.environment)
                if cut_short:
                    where = Path(session.folder).parent
                    warner.warn(f"{where} is nearly full, so the window ends early. Set TMPDIR to another disk.")

    return processes.repeating(check_disk, interval_s=0.1)


def _finish_windows(session: NsysSession) -> None:
    """After the job: wait for its workers, and summarize the windows that they didn't."""
    windows = session.windows()
    if not windows:
        return

    def busy_processes() -> list[int]:
        """The job's workers, and the `nsys stop` whose worker has died."""
        texts = [f"stop\0--session={session.name}", *(str(window.file) for window in windows[-MAX_WORKERS:])]
        return [pid for text in texts for pid in processes.with_argument(text)]

    if not wait_until(lambda: not busy_processes(), ANALYSIS_TIMEOUT_S):
        for pid in busy_processes():
            processes.send(pid, signal.SIGKILL)
    warner = Warner(job_goes_on=False)
    results = Results(Settings(max_disk_gb=None), warner, on_summary=show)
    closed = windows[:-1] if session.recording else windows
    for window in closed:
        if window.raw is not None and window.raw.exists():  # Its worker died.
            with warner.attempt("summarize a window"):
                results.submit(window)
    if session.recording:
        last = replace(session.stop(), notes=["The job died inside this window."])
        with warner.attempt("summarize a window"):
            results.submit(last)
    results.deliver(ANALYSIS_TIMEOUT_S)
    for window in windows:
        with warner.attempt("keep a report"):
            _publish_without_a_worker(window)
        remove_fragments(window.file.parent)
        remove_if_empty(window.file.parent)


def _publish_without_a_worker(window: Recorded) -> None:
    if window.raw is not None and window.raw.exists():
        from stepsight.capture.nsys.redact import publish  # It loads pandas.

        kept = shlex.quote(str(publish(window.raw, window.file, [])))
        say(f"a report has no summary. To try again: stepsight summarize {kept}")


def _shut_down(session: NsysSession, own: list[int]) -> None:
    """End the session. `own` holds its pids, since a process that is ending can't be found by its arguments."""

    def gone() -> bool:
        return not processes.with_argument(session.name) and not any(processes.exists(pid) for pid in own)

    if not wait_until(gone, _SHUTDOWN_WAIT_S if own else 1):
        with suppress(StepsightError):
            command = (session.nsys, "shutdown", f"--session={session.name}", "--kill=none")
            run_tool(*command, timeout=_SHUTDOWN_WAIT_S, env=session.environment)
        for pid in processes.with_argument(session.name):
            processes.send(pid, signal.SIGKILL)
        wait_until(gone, 2)
    processes.reap()
