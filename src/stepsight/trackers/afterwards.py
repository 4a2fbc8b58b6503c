"""Logging to MLflow and TensorBoard once the job has ended: from the launcher, or from `stepsight summarize`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from stepsight.errors import SettingsError, StepsightError
from stepsight.summary import Summary
from stepsight.system.messages import Warner
from stepsight.trackers.mlflow import NEW_RUN, MlflowTracker, import_mlflow, local_path
from stepsight.trackers.store import Send, Store
from stepsight.trackers.tensorboard.tracker import TensorBoardTracker

_STORES_FILE = "stores.json"
# MLflow's own defaults try for a quarter of an hour.
_SHORT_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


def leave_stores(folder: Path, stores: list[Store], upload_raw: bool) -> list[Store]:
    """In the job: say in the launcher's private folder where the summary is to go. Return the stores that it takes."""
    taken = {store: {"prefix": store.prefix, **address} for store in stores if (address := store.address())}
    (folder / _STORES_FILE).write_text(json.dumps({"stores": list(taken.values()), "upload_raw": upload_raw}))
    return list(taken)


def log_to_stores_left(folder: Path, summary: Summary, files: list[Path], raw: list[Path]) -> None:
    if not (file := folder / _STORES_FILE).exists():
        return
    left, warner = json.loads(file.read_text()), Warner(job_goes_on=False)
    _give_up_sooner()
    for address in left["stores"]:
        kind = MlflowTracker if "uri" in address else TensorBoardTracker
        store = kind(address.get("uri") or address["folder"], address.get("run"), address["prefix"], warner)
        store.log_or_warn(summary, files + raw * left["upload_raw"])


def log_to_mlflow_run(run: str, send: Send, prefix: str) -> str:
    """`run` is an id, the run's address from the browser, or "new". Return a sentence on where the results went."""
    found = re.fullmatch(r"(?:(https?://[^#]+?)/?#/.*?runs/)?([\w-]+)(?(1)(?:[/?].*)?)", run.strip())
    if found is None:
        raise SettingsError("--mlflow must be a run's id, its address from the browser, or `new`.")
    _give_up_sooner()
    uri, run_id = found[1] or import_mlflow().get_tracking_uri(), found[2]
    is_new = run_id == NEW_RUN
    if not is_new and (path := local_path(uri)) and not path.exists():  # MLflow would make an empty one.
        raise StepsightError(f"{path}: there is no MLflow store. Set MLFLOW_TRACKING_URI to that of run {run_id}.")
    tracker = MlflowTracker(uri, None if is_new else run_id, prefix, Warner())
    try:
        send(tracker)
    except Exception as error:
        cause = tracker.describe(error).rstrip(".")
        raise StepsightError(f"MLflow run {run_id}: {cause}. Check the id and MLFLOW_TRACKING_URI.") from None
    return f"added the results to MLflow run {tracker.run_id}."


def log_to_folder(folder: str, send: Send, prefix: str) -> str:
    """Return a sentence on where the results went."""
    if "://" in folder or not folder:
        raise SettingsError("--tensorboard must be a local folder. For a bucket, copy that folder's files there.")
    try:
        send(TensorBoardTracker(os.path.abspath(os.path.expanduser(folder)), None, prefix, Warner()))
    except OSError as error:
        raise StepsightError(f"{folder}: {error.strerror}. Give --tensorboard a folder that can be written.") from None
    return f"added the results to TensorBoard's folder {folder}."


def _give_up_sooner() -> None:
    for name, value in _SHORT_RETRIES.items():
        os.environ.setdefault(name, value)
