"""Reaching a W&B run after its job has ended, from the launcher or from `stepsight summarize`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from stepsight.errors import SettingsError, StepsightError
from stepsight.summary import Summary
from stepsight.system.messages import say
from stepsight.trackers.base import Address, Context, Receiver, require

SERVICE_VARIABLE = "WANDB_SERVICE"
# Settings for a process that logs on a job's behalf.
NOTHING_ABOUT_THIS_PROCESS: dict[str, Any] = {
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "console": "off",
    "silent": True,
}
_TIMEOUT_S = 30
_LIVE_STATES = ("running", "pending", "preempting")


class WandbReceiver(Receiver):
    """Starts W&B's service for the job to use, so that the run stays open after the job and can be attached to.

    A run that the job has finished, or that had another service, is resumed instead.
    """

    _owns_service = False

    def before_job(self) -> None:
        if find_spec("wandb") and SERVICE_VARIABLE not in os.environ:
            with self.warner.attempt("start W&B's service"):
                import wandb

                wandb.setup()
                self._owns_service = SERVICE_VARIABLE in os.environ

    def send(self, context: Context, address: Address, summary: Summary, files: list[Path]) -> None:
        def log(run: Any) -> None:
            self.tracker_class(context, run, may_commit=True).send(summary, files)

        identity = address["identity"]
        with self.warner.attempt(f"log to W&B run {identity['id']}; `stepsight summarize --wandb` can do it later"):
            if self._owns_service and not os.path.exists(address["finished_file"]):
                import wandb

                wandb.setup().settings.root_dir = identity["dir"]  # Where the run's tables have to be written.
                attach = vars(wandb).get("attach") or vars(wandb)["_attach"]  # Its name in older versions.
                log(attach(identity["id"]))
            else:
                say(resume_and_log(identity, log))

    def after_job(self, exit_code: int) -> None:
        """Finish the runs that are still open."""
        if self._owns_service:
            self._owns_service = False
            with self.warner.attempt("finish the W&B run"):
                sys.modules["wandb"].teardown(exit_code)


def parse_run_path(path: str) -> dict[str, str]:
    """ENTITY/PROJECT/RUN, or the run's address from the browser, as arguments of `wandb.init`."""
    parts = path.partition("?")[0].strip("/").split("/")
    if "runs" in parts[2:-1]:
        at = parts.index("runs", 2)
        parts = [*parts[at - 2 : at], parts[at + 1]]
    if len(parts) != 3 or not all(parts):
        raise SettingsError(f"--wandb is {path!r}; it must be ENTITY/PROJECT/RUN, as the run's overview page shows it.")
    return {"entity": parts[0], "project": parts[1], "id": parts[2]}


def resume_and_log(identity: dict[str, Any], log: Callable[[Any], None]) -> str:
    """Call `log` with a run that has ended, leaving its state, config and logs as they are.

    `identity` holds arguments of `wandb.init`. Returns a sentence on where the results went.
    """
    path = "/".join(filter(None, (identity[part] for part in ("entity", "project", "id"))))
    os.environ.pop(SERVICE_VARIABLE, None)  # A parent job's service would refuse a second use of its run.
    wandb = require("wandb", "--wandb")
    try:
        mode = identity.get("mode") or wandb.setup().settings.mode
        if mode == "disabled":
            raise StepsightError("W&B is disabled here. Unset WANDB_MODE, or run `wandb enabled`.")
        offline = mode in ("offline", "dryrun")
        if not offline and wandb.Api(timeout=_TIMEOUT_S).run(path).state in _LIVE_STATES:
            raise StepsightError(f"W&B run {path} is still running, and a second writer would collide. Let it end.")
        settings = wandb.Settings(
            x_primary=offline,
            x_update_finish_state=offline,  # An offline run has no state to keep, and older clients hang without this.
            **NOTHING_ABOUT_THIS_PROCESS,
            init_timeout=_TIMEOUT_S,
        )
        resume: Literal["must"] | None = None if offline else "must"
        with wandb.init(**identity, resume=resume, settings=settings) as run:
            log(run)
            folder = Path(run.dir).parent
    except (wandb.Error, ValueError, OSError) as error:
        raise StepsightError(f"W&B run {path}: {str(error).rstrip('.')}. Check the path and `wandb login`.") from None
    if offline:
        return f"W&B is offline, so the results wait in {folder}. To reach {path}, run this command again online."
    return f"added the results to W&B run {path}."
