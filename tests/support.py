"""Running jobs, and reading back what they leave."""

import functools
import json
import lzma
import math
import os
import socket
import sqlite3
import struct
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path

import pytest

from stepsight import markers

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
JOBS = ROOT / "tests" / "jobs"
EXAMPLES = ROOT / "examples"
PYTHON = sys.executable
STEPSIGHT = (PYTHON, "-m", "stepsight")
PUBLIC = ROOT.parent / "shared" / "public"

needs_public_files = pytest.mark.skipif(
    not PUBLIC.is_dir(), reason="needs other people's captures in ../shared/public. See docs/development.md."
)


def skip_outside_ci(reason):
    """For a missing program. CI installs them all, so there its absence is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(f"{reason} `.ci/run` installs it too.")


def run(*command, status=0, env=None, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, env={**os.environ, **(env or {})}, **options
    )
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def script(text, name="job.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name


def planted_line(job, case):
    """How a finding names the line of a job that has the comment "planted: CASE", up to the function."""
    (number,) = (n for n, line in enumerate(job.read_text().splitlines(), 1) if line.endswith(f"# planted: {case}"))
    return f"{job.name}:{number} in "


def executable(name, body):
    """Write a shell script that stands in for a tool, and give its path."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def unpack(name, target=None):
    target = Path(target or name)
    target.write_bytes(lzma.decompress((DATA / f"{name}.xz").read_bytes()))
    return target


def query(database, statements):
    """Run SQL statements, and give the last one's rows."""
    with closing(sqlite3.connect(database)) as db, db:
        return [db.execute(statement).fetchall() for statement in statements.split(";")][-1]


def windows(folder="stepsight-out"):
    found = [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*/summary.json"))]
    return sorted(found, key=lambda summary: summary["steps"]["first"])


def headline_step_ms(summary):
    """What a tracker gets as `step_ms`, from a summary's JSON."""
    return summary["steps"]["baseline_ms"] or summary["steps"]["mean_ms"]


def spans(folder="stepsight-out"):
    """The first step and the number of steps of each window."""
    return [(summary["steps"]["first"], summary["steps"]["count"]) for summary in windows(folder)]


def phases_by_step(folder="stepsight-out"):
    """From the raw trace of the only window: each timed step's ranges, in order."""
    (file,) = Path(folder).glob("*/*trace.json")
    events = [e for e in json.loads(file.read_text())["traceEvents"] if e.get("cat") == "user_annotation"]
    own = [e for e in sorted(events, key=lambda e: e["ts"]) if e["name"].startswith(markers.LABEL_PREFIX)]
    ranges = [(e["ts"], e["ts"] + e["dur"], *markers.from_label(e["name"])) for e in own]
    ended = min((start for start, _, name, _ in ranges if name == markers.WINDOW_END), default=math.inf)
    return {
        number: [name for since, until, name, inner in ranges if inner is None and start <= since and until <= end]
        for start, end, _, number in ranges
        if number is not None and start < ended
    }


def files_holding(secret, folder, nsys):
    """Reports are compressed, so their exports are searched as well. Only the text one shows arguments."""
    for report in list(Path(folder).rglob("*.nsys-rep")):
        for kind in ("sqlite", "text"):
            run(nsys, "export", f"--type={kind}", "-f", "true", "-o", report.with_suffix(f".{kind}"), report)
    return [file for file in Path(folder).rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


class StandIn:
    """An ncu for a machine with no GPU: see jobs/stand_in_ncu.py."""

    def __init__(self, real):
        self._folder = Path("stand-in").absolute()
        self._real = real
        settings = self._folder / "settings.json"
        self.path = executable(self._folder / "ncu", f'exec {PYTHON} {JOBS}/stand_in_ncu.py "{settings}" "$@"')
        self()

    def __call__(self, report="gpt-bf16-sections.ncu-rep", launches=12, **more):
        files = {"report": str(unpack(report, self._folder / "report")), "calls": str(self._folder / "calls")}
        (self._folder / "settings.json").write_text(
            json.dumps({"real": self._real, "launches": launches} | files | more)
        )

    def calls(self):
        file = self._folder / "calls"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


class OfflineRun:
    """The only offline W&B run under a folder, read from its transaction log."""

    def __init__(self, folder=".", run="offline-run-*"):
        (file,) = Path(folder).glob(f"wandb/{run}/*.wandb")
        self.files = file.parent / "files"
        records = list(_records(file.read_bytes()))
        self.run = next((record.run for record in records if record.HasField("run")), None)
        self.exit_code = next((record.exit.exit_code for record in records if record.HasField("exit")), None)
        self.history = [_row(record.history.item) for record in records if record.HasField("history")]
        self.artifacts = [record.artifact for record in records if record.HasField("artifact")]
        self.metrics = [record.metric for record in records if record.HasField("metric")]
        self.alerts = [record.alert for record in records if record.HasField("alert")]

    def rows(self, key):
        return [row for row in self.history if key in row]

    def uploaded(self):
        """The file names of each window's artifact."""
        own = [artifact for artifact in self.artifacts if artifact.type == "profile"]
        return [sorted(entry.path for entry in artifact.manifest.contents) for artifact in own]

    def table(self, row, key):
        table = json.loads((self.files / row[f"{key}.path"]).read_text())
        return [dict(zip(table["columns"], line, strict=True)) for line in table["data"]]


def offline_runs():
    return [OfflineRun(run=file.parent.name) for file in Path().glob("wandb/offline-run-*/*.wandb")]


def _row(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """LevelDB's log format: 32 KiB blocks of chunks, each with a checksum, a length and its place in a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, record = 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, place = struct.unpack_from("<IHB", data, at)
        if at + 7 + size > len(data):  # It is still being written.
            return
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if place in (1, 4):
            yield Record.FromString(record)
            record = b""


def check_known_calls(summary, shared):
    """A window of jobs/known_calls.py."""
    served, kernels = summary["serving"], summary["kernels"]
    (neg,), (others,) = ([each for each in kernels if ("neg" in each["name"]) == is_neg] for is_neg in (True, False))
    assert (served["calls"], served["concurrency"] > 4) == (12, True)
    assert not [note for note in summary["notes"] if "too low" in note]
    if not shared:
        assert (neg["count"], others["count"], served["shared_gpu_ms"]) == (36, 48, 0)
        assert (summary["copies"]["h2d"]["bytes"], served["own_share_pct"]) == (12 * 2**20, 100)
    else:
        assert served["shared_gpu_ms"] == summary["gpu"]["kernel_ms"]
    exactly = functools.partial(pytest.approx, rel=0.05 if shared else 1e-3)
    prefill_ms, decode_ms = 3 * neg["ms"] / neg["count"], 4 * others["ms"] / others["count"]
    assert served["h2d_bytes_per_call"] == exactly(2**20)
    assert served["gpu_ms_per_call"] == exactly(prefill_ms + decode_ms)
    assert {name: phase["gpu_ms"] for name, phase in served["phases"].items()} == exactly(
        {"prefill": prefill_ms, "decode": decode_ms}
    )
