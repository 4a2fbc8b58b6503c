"""The option `trackers`: the names and the objects that it takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stepsight.errors import SettingsError

# Each name that `trackers` takes, and its class. A line here is all that registers a tracker.
BUILT_IN_TRACKERS = {
    "wandb": "stepsight.trackers.wandb.tracker:WandbTracker",
    "mlflow": "stepsight.trackers.mlflow:MlflowTracker",
    "tensorboard": "stepsight.trackers.tensorboard.tracker:TensorBoardTracker",
}


def check_trackers(name: str, given: Any) -> tuple[Any, ...]:
    trackers = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for tracker in trackers:
        logs = any(hasattr(tracker, method) for method in ("log", "log_metrics", "add_scalar"))
        is_mlflow_run = hasattr(getattr(tracker, "info", None), "run_id")
        if not (logs or is_mlflow_run or (isinstance(tracker, str) and tracker in BUILT_IN_TRACKERS)):
            raise SettingsError(
                f"{tracker!r} is not a tracker. Give {', '.join(map(repr, BUILT_IN_TRACKERS))}, a W&B or MLflow run, "
                "a SummaryWriter, a Lightning logger, an Accelerator, or an object with a log(summary, files) method."
            )
    return trackers
