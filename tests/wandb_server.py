"""Enough of W&B's server, on loopback, for the real client to resume one run and upload to it."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LAST_ROW = {"_step": 49, "_runtime": 10, "train_loss": 0.5, "trainer/global_step": 49}
SCHEMA = {  # Older clients ask what the server can do.
    "InputFields": {"TypeInfo": {"inputFields": [{"name": "name"}]}},
    "ProbeRunInput": {"RunType": {"fields": []}},
    "ProbeServerCapabilities": {
        "QueryType": {"fields": [{"name": "serverInfo"}]},
        "ServerInfoType": {"fields": [{"name": "cliVersionInfo"}]},
    },
}


class WandbServer(ThreadingHTTPServer):
    def __init__(self, state):
        """`state` is the run's, or None where it doesn't exist."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.state = state
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
        self.environment["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = self.url  # Or it may ask the cloud's address.
        self.answering_artifacts = threading.Event()
        self.answering_artifacts.set()
        self.stream, self.configs, self.uploads = [], [], {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.answering_artifacts.set()
        self.shutdown()
        self.server_close()

    def streamed(self, name):
        chunks = [post["files"][name]["content"] for post in self.stream if name in post.get("files", {})]
        return [json.loads(line) for chunk in chunks for line in chunk]

    def answer(self, operation, variables):
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        run = self.state and {
            "id": "r",
            "name": "abc123",
            "displayName": "run",
            "state": self.state,
            "sweepName": None,
            "project": project,
            "config": json.dumps({"lr": {"value": 0.1}}),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(LAST_ROW),
            "historyTail": json.dumps([json.dumps(LAST_ROW)]),
            "eventsTail": "[]",
            "historyLineCount": 50,
            "eventsLineCount": 0,
            "logLineCount": 0,
        }
        if "Artifact" in operation:
            self.answering_artifacts.wait(120)
        given = variables.get("input") or variables
        if operation in SCHEMA:
            return SCHEMA[operation]
        if operation == "UpsertBucket":
            self.configs += [json.loads(given["config"])] if given.get("config") else []
            return {"upsertBucket": {"bucket": run, "inserted": False}}
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": [*map(self.slot, given["files"])]}}
        if operation == "CreateArtifact":
            artifact = {"id": "a", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if operation.endswith("ArtifactManifest"):
            manifest = {"artifactManifest": {"id": "m", "file": self.slot("manifest")}}
            return {"createArtifactManifest": manifest, "updateArtifactManifest": manifest}
        if operation == "CreateArtifactFiles":
            edges = [{"node": self.slot(file["name"])} for file in given["artifactFiles"]]
            return {"createArtifactFiles": {"files": {"edges": edges}}}
        viewer = {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}
        return {
            "viewer": viewer,
            "project": {"run": run, "artifact": None},
            "model": {**project, "bucket": run},
            "serverInfo": {"features": [], "cliVersionInfo": {"max_cli_version": "1.0.0"}},
        }

    def slot(self, name):
        return {"name": name, "uploadUrl": f"{self.url}/upload/{name}", "uploadHeaders": [], "artifact": {"id": "a"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.body()
        if self.path.endswith("/file_stream"):
            self.server.stream.append(json.loads(request))
        if not self.path.endswith("/graphql"):
            return self.reply({})
        request = json.loads(request)
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
        return self.reply({"data": self.server.answer(operation, request.get("variables") or {})})

    def do_PUT(self):
        self.server.uploads[self.path.removeprefix("/upload/")] = self.body()
        self.reply({})

    def body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data

    def reply(self, content):
        data = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass
