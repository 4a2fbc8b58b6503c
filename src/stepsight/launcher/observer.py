"""Watching for steps where no tool starts the job.

There the launcher becomes the job, which so keeps its pid, terminal, signals and exit status. It leaves a process
behind to watch, which ends at the job's first step.
"""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from stepsight.config.launch import REPLIES_VARIABLE, Launch
from stepsight.launcher.job import Job
from stepsight.launcher.step_watch import StepWatch
from stepsight.system import processes
from stepsight.system.messages import attempt_quietly
from stepsight.system.watchdog import processes_with

_POLL_INTERVAL_S = 0.05


def observed(job: Job) -> Job:
    """Start the observer of this process, and give the job that replies to it. This process must then exec that job."""
    with attempt_quietly("watch for steps"):
        folder = Path(tempfile.mkdtemp(prefix="stepsight-")).absolute()
        # The job's own Python removes this file as it exits, and waits for the folder to go. See hook/sitecustomize.py.
        running = folder / f"running-{os.getpid()}"
        running.touch()
        own = psutil.Process()
        before_exec, closes_at_exec = os.pipe()
        if (child := os.fork()) == 0:
            try:
                _detach()
                os.close(closes_at_exec)
                os.read(before_exec, 1)
                _observe(own, running)
            finally:
                os._exit(0)
        with suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(child, 0)
        return replace(job, variables={REPLIES_VARIABLE: str(folder)})
    return job


def _detach() -> None:
    """Be no child of the job's, take none of its signals, and hold none of its files but standard error."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.setsid()
    if os.fork():
        os._exit(0)
    for number in set(processes.inheritable_files()) - {2}:
        os.close(number)


def _observe(job: psutil.Process, running: Path) -> None:
    folder = running.parent
    launch = Launch(folder=str(folder))
    try:
        watch = StepWatch(launch, job.pid)
        while running.exists() and not watch.is_over and _goes_on(job, folder):
            time.sleep(_POLL_INTERVAL_S)
            watch.check()
        if exception := launch.replies.exception:
            watch.finish(f"with {exception}")
        elif running.exists() and launch.replies.first_python == job.pid:
            watch.finish("abruptly")
        else:
            watch.finish(None)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _goes_on(job: psutil.Process, folder: Path) -> bool:
    """Whether the job is there, or anything that it has left in the background."""
    return processes.state(job) != "gone" or bool(processes_with("environ", f"\0{REPLIES_VARIABLE}={folder}\0"))
