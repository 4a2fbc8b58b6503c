"""A W&B run for a server that has none. A helper process, which runs this module, owns it.

Servers are ended by signals that run no exit handler. The helper reads a line for each window or live reading. When its
input closes, it logs the windows that were still being analysed and finishes the run. It also keeps wandb's import and
threads out of the server.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
import psutil

from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import SUMMARY_FILE, Summary, window_files
from stepsight.summary.retention import hold_captures, releasing
from stepsight.system.messages import Warner, say, warn
from stepsight.system.polling import wait_until
from stepsight.system.tools import helper_environment, start_helper
from stepsight.trackers.base import Context, require
from stepsight.trackers.wandb.after_job import NOTHING_ABOUT_THIS_PROCESS, SERVICE_VARIABLE
from stepsight.trackers.wandb.rows import FINAL_WAIT_S
from stepsight.trackers.wandb.tracker import WandbTracker

_ANALYSIS_WAIT_S = 200
_FINISH_WAIT_S = 600


class OwnRun:
    """The server's side. It starts the helper at the first window or reading, and again if that has died."""

    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None

    def log_when_summarized(self, folder: Path, analysis: int, upload_raw: bool) -> None:
        """Have a window logged, once the process with the pid `analysis` has summarized it."""
        pipe = self._pipe()
        hold = hold_captures(folder) if upload_raw else None
        pipe.write(json.dumps({"window": [folder, analysis, upload_raw, hold]}, default=str).encode() + b"\n")

    def log_live(self, readings: list[Reading]) -> None:
        for reading in readings:
            self._offer({"live": reading})

    def log_alert(self, alert: Alert) -> None:
        self._offer({"alert": alert})

    def finish(self) -> None:
        """Have the run finished, and wait a limited time for that."""
        if helper := self.close_pipe():
            try:
                helper.wait(FINAL_WAIT_S)
            except subprocess.TimeoutExpired:
                warn(f"W&B is slow to answer. Process {helper.pid} goes on trying, and the files are kept.")

    def close_pipe(self) -> subprocess.Popen[bytes] | None:
        """Close this process's end of the pipe, without waiting. Returns the helper, if there was one."""
        helper, self._helper = self._helper, None
        if helper is not None and helper.stdin is not None:
            helper.stdin.close()
        return helper

    def _offer(self, message: dict[str, object]) -> None:
        """If the helper is stuck and its pipe has filled, the message is dropped."""
        pipe = self._pipe()
        _, writable, _ = select.select([], [pipe], [], 0)
        if writable:
            pipe.write(json.dumps(message).encode() + b"\n")

    def _pipe(self) -> IO[bytes]:
        if self._helper is None or self._helper.poll() is not None:
            self._helper = start_helper(__name__, env=_helpers_variables(), stdin=subprocess.PIPE, bufsize=0)
        assert self._helper.stdin is not None
        return self._helper.stdin


def _helpers_variables() -> dict[str, str]:
    environment = {"WANDB_RUN_GROUP": _group(), **helper_environment()}
    for variable in (SERVICE_VARIABLE, "WANDB_RUN_ID", "WANDB_RESUME"):  # Workers would collide in one run.
        environment.pop(variable, None)
    environment["WANDB_NAME"] = f"{environment.get('WANDB_NAME') or socket.gethostname()}-pid{os.getpid()}"
    return environment


def _group() -> str:
    """Named after the server's main process: the parent, where that runs the same Python."""
    main = psutil.Process()
    with suppress(psutil.Error):
        if (parent := main.parent()) is not None and parent.exe() == main.exe():
            main = parent
    return f"{socket.gethostname()}-{time.strftime('%Y%m%d', time.localtime(main.create_time()))}-pid{main.pid}"


def _run_helper() -> None:
    warner, tracker = Warner(), None
    for message in map(json.loads, sys.stdin):
        if "live" in message:
            with warner.attempt("log live counters to W&B"):
                tracker = tracker or _start_run(warner)
                tracker.send_live([msgspec.convert(message["live"], Reading)])
            continue
        if "alert" in message:
            with warner.attempt("send an alert to W&B"):
                tracker = tracker or _start_run(warner)
                tracker.send_alert(Alert(*message["alert"]), 0)
            continue
        folder, analysis, upload_raw, hold = message["window"]
        with warner.attempt("log a window to W&B; `stepsight summarize --wandb` can do it later"), releasing(hold):
            if _wait_for_summary(file := Path(folder, SUMMARY_FILE), analysis):
                tracker = tracker or _start_run(warner)
                summary = Summary.load(file)
                tracker.send(summary, window_files(summary, file.parent, upload_raw))
    if tracker is not None:
        if hasattr(signal, "alarm"):
            signal.alarm(_FINISH_WAIT_S)
        with warner.attempt("finish the W&B run"):
            tracker.run.finish()


def _wait_for_summary(file: Path, analysis: int) -> bool:
    with suppress(psutil.Error):
        worker = psutil.Process(analysis)
        wait_until(lambda: file.exists() or worker.status() == psutil.STATUS_ZOMBIE, _ANALYSIS_WAIT_S)
    return file.exists()


def _start_run(warner: Warner) -> WandbTracker:
    wandb = require("wandb", 'trackers=["wandb"]')
    settings = wandb.Settings(**NOTHING_ABOUT_THIS_PROCESS)
    project = wandb.setup().settings.project or "stepsight"
    run = wandb.init(project=project, job_type=os.environ.get("WANDB_JOB_TYPE", "serve"), settings=settings)
    if not run.disabled:
        say(f"logging to W&B run {run.name}, in group {run.group}: {Path(run.dir).parent if run.offline else run.url}")
    return WandbTracker(Context(warner=warner), run, may_commit=True)


if __name__ == "__main__":
    _run_helper()
