"""Adding results to a W&B run that has ended, leaving its state, config and logs as they are."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from stepsight.errors import SettingsError, StepsightError
from stepsight.system.messages import Warner
from stepsight.trackers.store import Send
from stepsight.trackers.wandb.tracker import NOTHING_ABOUT_THIS_PROCESS, WandbTracker

_TIMEOUT_S = 30
_LIVE_STATES = ("running", "pending", "preempting")


def parse_run_path(path: str) -> tuple[str, str, str]:
    """ENTITY/PROJECT/RUN, or the run's address from the browser."""
    parts = path.partition("?")[0].strip("/").split("/")
    if "runs" in parts[2:-1]:
        at = parts.index("runs", 2)
        parts = [*parts[at - 2 : at], parts[at + 1]]
    if len(parts) != 3 or not all(parts):
        raise SettingsError(f"--wandb is {path!r}; it must be ENTITY/PROJECT/RUN, as the run's overview page shows it.")
    return parts[0], parts[1], parts[2]


def log_to_finished_run(path: str, send: Send, prefix: str) -> str:
    """Return a sentence on where the results went."""
    entity, project, run_id = parse_run_path(path)
    return resume_and_log({"entity": entity, "project": project, "id": run_id}, send, prefix)


def resume_and_log(identity: dict[str, Any], send: Send, prefix: str) -> str:
    """`identity` holds arguments of `wandb.init`."""
    path = "/".join(filter(None, (identity[part] for part in ("entity", "project", "id"))))
    os.environ.pop("WANDB_SERVICE", None)  # A parent job's service would refuse a second use of its run.
    try:
        import wandb
    except ImportError:
        raise StepsightError("--wandb needs the wandb package: pip install wandb") from None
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
            send(WandbTracker(run, prefix, counter_is_free=True, warner=Warner()))
            folder = Path(run.dir).parent
    except (wandb.Error, ValueError, OSError) as error:
        raise StepsightError(f"W&B run {path}: {str(error).rstrip('.')}. Check the path and `wandb login`.") from None
    if offline:
        return f"W&B is offline, so the results wait in {folder}. To reach {path}, run this command again online."
    return f"added the results to W&B run {path}."
