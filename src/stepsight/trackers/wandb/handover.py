"""Logging to a job's W&B run from the launcher, when the summary is only complete after the job has ended.

The launcher starts W&B's service and the job uses it, so the run stays open after the job. A run that the job
finished by itself is resumed instead.
"""

from __future__ import annotations

import json
import os
from importlib.util import find_spec
from operator import methodcaller
from pathlib import Path
from typing import Any

from stepsight.system.messages import Warner, say
from stepsight.summary import Summary
from stepsight.trackers.afterwards import log_to_stores_left
from stepsight.trackers.wandb.tracker import WandbTracker
from stepsight.trackers.wandb.finished import resume_and_log
from stepsight.trackers.wandb.rows import when_finishing

_RUNS_FILE = "wandb-runs.json"
_SERVICE_VARIABLE = "WANDB_SERVICE"


def leave_runs(folder: Path, runs: list[Any], prefix: str, upload_raw: bool) -> None:
    """In the job: say which runs the summary is for."""
    found = [
        {
            "id": run.id,
            "entity": run.entity or None,
            "project": run.project or None,
            "mode": "offline" if run.offline else "online",
            "dir": run.settings.root_dir,
        }
        for run in runs
        if not run.disabled
    ]
    (folder / _RUNS_FILE).write_text(json.dumps({"runs": found, "prefix": prefix, "upload_raw": upload_raw}))
    for run in runs:
        when_finishing(run, (folder / f"finished-{run.id}").touch)


class Handover:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._serving = False
        self._warner = Warner(job_goes_on=False)

    def serve(self) -> None:
        """Call before the job starts, and only if it runs in this Python environment: versions must match."""
        if find_spec("wandb") and _SERVICE_VARIABLE not in os.environ:
            with self._warner.attempt("start W&B's service"):
                import wandb

                wandb.setup()
                self._serving = _SERVICE_VARIABLE in os.environ

    def log(self, summary: Summary, files: list[Path], raw: list[Path]) -> None:
        self._log_to_wandb(summary, files, raw)
        log_to_stores_left(self._folder, summary, files, raw)

    def _log_to_wandb(self, summary: Summary, files: list[Path], raw: list[Path]) -> None:
        if not (file := self._folder / _RUNS_FILE).exists():
            return
        left = json.loads(file.read_text())
        files = files + raw * left["upload_raw"]
        for run in left["runs"]:
            with self._warner.attempt(f"log to W&B run {run['id']}; `stepsight summarize --wandb` can do it later"):
                if self._serving and not (self._folder / f"finished-{run['id']}").exists():
                    import wandb

                    wandb.setup().settings.root_dir = run["dir"]  # Where the run's tables have to be written.
                    attach = vars(wandb).get("attach") or vars(wandb)["_attach"]  # Its name in older versions.
                    attached = attach(run["id"])
                    WandbTracker(attached, left["prefix"], True, self._warner).send(summary, files)
                else:
                    say(resume_and_log(run, methodcaller("send", summary, files), left["prefix"]))

    def close(self, exit_code: int) -> None:
        """Finish the runs that are still open."""
        if self._serving:
            self._serving = False
            with self._warner.attempt("finish the W&B run"):
                import wandb

                wandb.teardown(exit_code)
