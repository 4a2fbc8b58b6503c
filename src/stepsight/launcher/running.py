"""Running a job as the child of a supervisor that nsys or ncu has launched, and seeing it to its end."""

from __future__ import annotations

import json
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepsight.config.launch import LAUNCH_VARIABLE
from stepsight.launcher import supervisor
from stepsight.launcher.job import Ending, Job, NotLaunched, ToolLost
from stepsight.launcher.signals import SignalForwarder, ignored_signals
from stepsight.launcher.step_watch import StepWatch
from stepsight.system import processes
from stepsight.system.detached import start_detached
from stepsight.system.messages import say, warn
from stepsight.system.polling import wait_until
from stepsight.system.sockets import bound, is_own
from stepsight.system.watchdog import processes_with, watching_job

POLL_INTERVAL_S = 0.2
END_WAIT_S = 60  # For a job that was told to end after its window: it may still be uploading.
_STRAGGLER_WAIT_S = 10  # Under Lightning's ddp, rank 0 exits without waiting for the others.
_KILL_WAIT_S = 10
_ABORT_WAIT_S = 5  # Between SIGTERM and SIGKILL, for a job whose tool is lost.


def supervisor_command(name: str) -> list[str]:
    return [sys.executable, "-I", "-S", supervisor.__file__, name]


def listen(name: str) -> socket.socket:
    try:
        return bound(name)
    except OSError as error:
        raise NotLaunched(f"the launcher could not open its socket: {error}.") from None


def accept_own(server: socket.socket, timeout_s: float) -> socket.socket | None:
    """Accept a connection from this user alone. Any user can reach the socket, and the job's secrets go over it."""
    if not select.select([server], [], [], timeout_s)[0]:
        return None
    link = server.accept()[0]
    if is_own(link):
        return link
    link.close()
    return None


def start_tool(command: list[str], environment: dict[str, str], output: Path) -> subprocess.Popen[bytes]:
    """Start nsys or ncu in a session of its own, with both of its streams going to `output`."""
    try:
        with output.open("ab") as file:
            tool = start_detached(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        processes.track_exit_code(tool)
        return tool
    except OSError as error:
        raise NotLaunched(f"{Path(command[0]).name} could not be started: {error}.") from None


def await_supervisor(server: socket.socket, tool: subprocess.Popen[bytes], timeout_s: float) -> socket.socket | None:
    """Wait for the tool's supervisor to connect. None if the tool ends first, or is killed at the timeout."""
    link = None

    def called_or_ended() -> bool:
        nonlocal link
        link = accept_own(server, 0.1)
        return link is not None or tool.poll() is not None

    if not wait_until(called_or_ended, timeout_s, interval_s=0):
        processes.send(-tool.pid, signal.SIGKILL)
    return link


def run_job(
    link: socket.socket,
    job: Job,
    *,
    tool: str,
    given_to_tool: dict[str, str],
    overrides: dict[str, str],
    check_tool: Callable[[], None] = lambda: None,
) -> Ending:
    """Have the supervisor start the job, and pass signals on to it until it ends.

    Args:
        link: The connection to the supervisor.
        job: What to start.
        tool: "nsys" or "ncu".
        given_to_tool: The environment that the tool was started with.
        overrides: Variables that replace those which the tool gives its child.
        check_tool: Called every POLL_INTERVAL_S. If it raises ToolLost, the job is ended, with status 1.
    """
    spec = {
        "program": job.program,
        "command": job.command,
        "files": job.files,
        "environment": job.environment(),
        "ignored_signals": ignored_signals(),
        "tool": tool,
        "tool_environment": given_to_tool,
        "overrides": overrides,
    }
    pid = None
    with SignalForwarder() as forwarder, link.makefile("rb", buffering=0) as answers:
        try:
            try:
                socket.send_fds(link, [b"."], job.files)
                link.sendall(json.dumps(spec).encode() + b"\n")
                pid = _read_number(answers, while_waiting=check_tool)
            except (OSError, ValueError):
                raise NotLaunched(f"the command could not be started under {tool}.") from None
            forwarder.send_to(pid)
            deadline = _EndDeadline(pid, job)
            steps = StepWatch(job.launch, pid, wanted=job.launch.nsys is not None or job.launch.ncu_socket is not None)
            with watching_job(job.folder, pid):
                code = _wait_for_job(pid, answers, tool=tool, checks=[deadline.check, steps.check, check_tool])
        except ToolLost as lost:
            warn(f"{lost} The job can't go on without it, so it is being ended. Whatever was measured is kept.")
            _abort(job, pid)
            return Ending(1, aborted_because=str(lost))
        if forwarder.terminated:  # Children that a dead shell left behind.
            processes.send(-pid, signal.SIGTERM)
        wait_until(lambda: not processes.exists(-pid), _STRAGGLER_WAIT_S)
        ending = Ending(0 if deadline.passed else code, forwarder.interrupted)
        steps.finish(ending.failure)
        return ending


def _abort(job: Job, group: int | None) -> None:
    """Send SIGTERM to the job's group. Then kill what is left, even in other groups, as torchrun's workers are."""
    mark = f"\0{LAUNCH_VARIABLE}={job.environment()[LAUNCH_VARIABLE]}\0"

    def signal_all(number: int) -> bool:
        processes.reap()
        targets = processes_with("environ", mark)
        if group is not None:
            targets.add(-group)
        reached = [target for target in targets if processes.send(target, number)]
        return bool(reached)

    if group is not None:
        processes.send(-group, signal.SIGTERM)
    wait_until(lambda: not signal_all(0), _ABORT_WAIT_S)
    wait_until(lambda: not signal_all(signal.SIGKILL), _KILL_WAIT_S)


def run_without_tool(job: Job) -> Ending:
    """Run the job as the launcher's own child, and pass signals on to it until it ends."""
    with SignalForwarder() as forwarder:
        process = subprocess.Popen(
            job.command, executable=job.program, env=job.environment(), close_fds=False, start_new_session=True
        )
        forwarder.send_to(process.pid)
        with watching_job(job.folder, process.pid):
            return Ending(process.wait(), forwarder.interrupted)


def release(link: socket.socket) -> None:
    """Let the supervisor end."""
    with suppress(OSError):
        link.sendall(b".")


class _EndDeadline:
    """Ends a job that was told to end after its window and has not: it may have caught the exit, or be a thread.

    It has no deadline until the job replies. At the deadline it sends SIGTERM, sets `passed`, and later sends SIGKILL.
    """

    def __init__(self, pid: int, job: Job) -> None:
        self.passed = False
        self._pid, self._job = pid, job
        self._deadline: float | None = None

    def check(self) -> None:
        if not self._job.flags.get("stop_after_window"):
            return
        if self._deadline is None:
            if self._job.launch.replies.wants_sigterm:
                self._deadline = time.monotonic()
            elif 0 in self._job.launch.replies.ended_ranks:
                self._deadline = time.monotonic() + END_WAIT_S
        elif time.monotonic() > self._deadline:
            if self.passed:
                processes.send(-self._pid, signal.SIGKILL)
            else:
                say("the capture is done and the job is still running, so it gets SIGTERM.")
                processes.send(-self._pid, signal.SIGTERM)
            self.passed = True
            self._deadline = time.monotonic() + _KILL_WAIT_S


def _read_number(answers: socket.SocketIO, while_waiting: Callable[[], None]) -> int:
    """The supervisor's next answer. Raises OSError or ValueError if the supervisor has died."""
    while not select.select([answers], [], [], POLL_INTERVAL_S)[0]:
        while_waiting()
    return int(answers.readline())


def _wait_for_job(pid: int, answers: socket.SocketIO, tool: str, checks: list[Callable[[], None]]) -> int:
    """Return the job's exit code. `checks` are called every POLL_INTERVAL_S until then."""
    code = None

    def poll() -> None:
        nonlocal code
        code = processes.reap().get(pid, code)
        for check in checks:
            check()

    with suppress(OSError, ValueError):
        return _read_number(answers, while_waiting=poll)
    # The supervisor died with the tool, which makes the job this process's own child.
    while code is None and processes.send(pid, 0):
        time.sleep(POLL_INTERVAL_S)
        poll()
    if code is None:
        warn(f"{tool} died, and the job's exit status was lost with it.")
        return 1
    return code
