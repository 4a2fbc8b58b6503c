"""Reading back trackers' stores with their own libraries, and MLflow servers that are up or down."""

import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import PYTHON, _records, free_port, run, wait_for


class Experiment:
    """One test's experiment in a real SQLite store."""

    def __init__(self, uri, folder):
        from mlflow import MlflowClient

        self.uri, self.client, self.name = uri, MlflowClient(uri), folder.name
        self.id = self.client.create_experiment(self.name, artifact_location=(folder / "artifacts").as_uri())

    def new_run(self, status=None):
        run_id = self.client.create_run(self.id).info.run_id
        if status:
            self.client.set_terminated(run_id, status)
        return run_id

    def runs(self, order_by="start_time"):
        return [MlflowRun(self.client, each) for each in self.client.search_runs([self.id], order_by=[order_by])]


class MlflowRun:
    def __init__(self, client, run):
        self._client, self.id, self.status, self.end_time = client, run.info.run_id, run.info.status, run.info.end_time
        self.metrics, self.tags, self._experiment = run.data.metrics, run.data.tags, run.info.experiment_id
        self.files = Path(run.info.artifact_uri.removeprefix("file://"))

    def series(self, key):
        return sorted((each.step, each.value) for each in self._client.get_metric_history(self.id, key))

    def table(self, name):
        """As MLflow loads it, which takes its format and its entry in the run's tags."""
        return self._client.load_table(self._experiment, name, [self.id]).to_dict("records")

    def windows(self):
        return [json.loads(file.read_text()) for file in sorted(self.files.glob("stepsight/*/summary.json"))]


def wandb_summary(folder="."):
    """An offline run's summary, by W&B's own reader. The oldest wandb has none, so it is kept off the path."""
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    return json.loads(run(PYTHON, "-m", "wandb", "leet", "summary", file, env={"PYTHONPATH": ""}).stdout)["summary"]


def wandb_charts():
    """Each chart's definition, which is kept in the run's config."""
    (file,) = Path().glob("wandb/offline-run-*/*.wandb")
    updates = [item for record in _records(file.read_bytes()) for item in record.config.update]
    return {item.nested_key[2]: json.loads(item.value_json) for item in updates if "visualize" in item.nested_key}


class Board:
    """A TensorBoard run's folder."""

    def __init__(self, folder):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        self.folder = Path(folder)
        self._events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()
        self.keys = self._events.Tags()["scalars"]

    def series(self, key):
        return [(each.step, each.value) for each in self._events.Scalars(key)]

    def shown(self, key):
        """The HTML that the Text tab makes of the last entry."""
        from tensorboard.plugin_util import markdown_to_safe_html

        tag = f"{key}/text_summary"
        assert self._events.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        return markdown_to_safe_html(self._events.Tensors(tag)[-1].tensor_proto.string_val[0])


@contextmanager
def mlflow_server():
    """The real one. Gives its host and port."""
    port = free_port()
    command = [PYTHON, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        open("server.log", "w") as log,
        subprocess.Popen(command, env=env, stderr=log, stdout=log, start_new_session=True) as server,
    ):
        try:
            wait_for(lambda: "startup complete" in Path(log.name).read_text(), 240)
            yield f"127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def broken_server(status):
    """Gives a host and port. Each request gets `status` with its own address in the body, or with None no answer."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status is None:
                over.wait()
                return
            body = f"{self.path} {self.headers['Authorization']}".encode()
            with suppress(OSError):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            over.set()
            server.shutdown()
