"""The process that owns a server's W&B run. It reads a line for each window or live reading, until the server ends."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from stepsight.errors import StepsightError
from stepsight.live.reading import Reading
from stepsight.system.messages import Warner, say
from stepsight.summary.retention import releasing
from stepsight.summary import SUMMARY_FILE, Summary, window_files
from stepsight.trackers.wandb.tracker import NOTHING_ABOUT_THIS_PROCESS, WandbTracker
from stepsight.trackers.wandb.rows import Rows

_ANALYSIS_WAIT_S = 200
_FINISH_WAIT_S = 600


def log_windows() -> None:
    warner, run = Warner(), None
    for line in sys.stdin:
        if "live" in (message := json.loads(line)):
            with warner.attempt("log live counters to W&B"):
                run = run or _start_run()
                Rows.of(run).add_live(msgspec.convert(message["live"], Reading), "stepsight", True)
            continue
        folder, analysis, upload_raw, hold = message["window"]
        with warner.attempt("log a window to W&B; `stepsight summarize --wandb` can do it later"), releasing(hold):
            if _await_summary(file := Path(folder, SUMMARY_FILE), analysis):
                run = run or _start_run()
                summary = Summary.load(file)
                files = window_files(summary, file.parent, upload_raw)
                WandbTracker(run, "stepsight", True, warner).send(summary, files)
    if run is not None:
        if hasattr(signal, "alarm"):
            signal.alarm(_FINISH_WAIT_S)
        with warner.attempt("finish the W&B run"):
            run.finish()


def _await_summary(file: Path, analysis: int) -> bool:
    deadline = time.monotonic() + _ANALYSIS_WAIT_S
    with suppress(psutil.Error):
        worker = psutil.Process(analysis)
        while not file.exists() and worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.1)
    return file.exists()


def _start_run() -> Any:
    try:
        import wandb
    except ImportError:
        raise StepsightError('trackers=["wandb"] needs the wandb package: pip install wandb') from None
    settings = wandb.Settings(**NOTHING_ABOUT_THIS_PROCESS)
    project = wandb.setup().settings.project or "stepsight"
    run = wandb.init(project=project, job_type=os.environ.get("WANDB_JOB_TYPE", "serve"), settings=settings)
    if not run.disabled:
        say(f"logging to W&B run {run.name}, in group {run.group}: {Path(run.dir).parent if run.offline else run.url}")
    return run


if __name__ == "__main__":
    # A service manager signals every process, and the server's end follows.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log_windows()
