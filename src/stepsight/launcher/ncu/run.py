"""One job under ncu, from its start until ncu has ended."""

from __future__ import annotations

import re
import secrets
import socket
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from stepsight.capture.ncu.backend import REPORT_FILE
from stepsight.config.settings import Selection
from stepsight.launcher.job import Ending, Job, NotLaunched
from stepsight.launcher.ncu.commands import LOCAL_SOCKET, Commands
from stepsight.launcher.ncu.idle import IdleNcus
from stepsight.launcher.ncu.measurement import Measurement
from stepsight.launcher.ncu.monitor import NcuMonitor
from stepsight.launcher.ncu.window_server import WindowServer
from stepsight.launcher.running import await_supervisor, listen, release, run_job, start_tool, supervisor_command
from stepsight.readers.ncu import log
from stepsight.system import processes
from stepsight.system.messages import say
from stepsight.system.sockets import peer_pid
from stepsight.system.tools import error_sentence, tool_environment

_START_TIMEOUT_S = 60
_REPORT_TIMEOUT_S = 600  # Where ncu runs the job again and again, it builds the report only afterwards.
_END_WAIT_S = 15
_RANK_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed|mpirun|mpiexec|srun")


@dataclass
class NcuRun:
    """What a job under ncu left behind."""

    ending: Ending
    window: WindowServer  # It has stopped serving, and holds the measurement and the window's details.

    @property
    def aborted_with_nothing(self) -> bool:
        """Whether the run was ended early, and there is no launch to summarize. The user has been told why."""
        measured = self.window.measurement is not None and self.window.measurement.has_results()
        return self.ending.aborted_because is not None and not measured


def selection_of(job: Job) -> Selection:
    return Selection(**{name: job.flags.get(name) for name in vars(Selection())})


def from_start_options(commands: Commands, job: Job) -> list[str]:
    """With no window to pick rank zero, a job of several ranks is measured on its first GPU alone."""
    many = commands.request.from_start and any(_RANK_LAUNCHERS.fullmatch(Path(word).name) for word in job.command)
    return ["--devices=0"] if many else []


def run_under_ncu(commands: Commands, job: Job) -> NcuRun:
    """Run the job, once for each pass in the replay modes that need it, and end every ncu."""
    folder = Path(job.folder)
    name = f"stepsight-{secrets.token_hex(8)}"
    address, launch_log = f"{name}-window", folder / "launch.out"
    direct = None  # The measurement, where the ncu that launches the job makes it too.
    if not commands.attaches:
        direct = Measurement(commands, selection_of(job), report=folder / REPORT_FILE, folder=folder)
    if not commands.request.from_start:
        job = job.with_launch(ncu_socket=address, ncu_attaches=commands.attaches)
    job.launch.replies.forget_ending()  # Before ncu starts, since its progress thread can ask for the job's end.
    idle = IdleNcus(commands, folder)
    with ExitStack() as cleanup:
        server = cleanup.enter_context(listen(name))
        windows = WindowServer(address, commands, folder=folder, measurement=direct, idle=idle)
        cleanup.callback(windows.close)
        windows.job_reports = not job.launch.launcher_reports
        if direct is None:
            ncu = start_tool([*commands.launch(), *supervisor_command(name)], tool_environment(), launch_log)
        else:
            ncu = direct.launch([*from_start_options(commands, job), *supervisor_command(name)])
            ends_when_full = commands.request.from_start and not commands.request.reruns
            direct.show_progress(when_full=job.launch.replies.ask_for_sigterm if ends_when_full else None)

        def run_pass(link: socket.socket, job: Job) -> Ending:
            monitor = NcuMonitor(supervisor=peer_pid(link), session=ncu.pid, windows=windows, direct=direct)
            cleanup.callback(monitor.remove_pipes)
            given, overrides = tool_environment(), LOCAL_SOCKET if commands.attaches else {}
            with link:
                ending = run_job(
                    link, job, tool="ncu", given_to_tool=given, overrides=overrides, check_tool=monitor.check
                )
                release(link)
            return ending

        grace_s = 0
        try:
            if (link := await_supervisor(server, ncu, _START_TIMEOUT_S)) is None:
                output = direct.output() if direct else launch_log.read_text(errors="replace")
                raise NotLaunched(log.explain(output) or f"ncu could not launch the job: {error_sentence(output)}")
            with idle.attaching() if commands.attaches else nullcontext():
                ending = run_pass(link, job)
            if commands.request.reruns:  # ncu launches a new supervisor for each pass.
                passes = 1
                while ending == Ending(0) and (link := await_supervisor(server, ncu, _REPORT_TIMEOUT_S)):
                    passes += 1
                    say(f"ncu runs the command again, for pass {passes}.")
                    windows.allow_another_window()
                    job.launch.replies.forget_ending()
                    ending = run_pass(link, job.repeated())
                if ending != Ending(0):
                    processes.end_group(ncu, grace_s=0)
            grace_s = _END_WAIT_S
        finally:
            processes.end_group(ncu, grace_s)
            if windows.measurement is not None:
                windows.measurement.close(grace_s)
            idle.close()
            processes.reap()
    return NcuRun(ending, windows)
