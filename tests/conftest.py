import json
import os
import runpy
import secrets
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from exporter import OURS, exporter
from faults import Site
from stores import Experiment
from support import StandIn, executable, skip_outside_ci, unpack

from stepsight import StepsightError
from stepsight.frontends.annotation import Annotation
from stepsight.system.tools import find_tool

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Test modules are imported before any fixture runs.
if "PYTEST_XDIST_WORKER" in os.environ:  # Tests share the cores, and idle OpenMP threads spin.
    os.environ["OMP_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it, and so would its jobs.

FAILURE_LOG = Path(__file__).with_name("failure_log")
runpy.run_path(str(FAILURE_LOG / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(FAILURE_LOG), os.environ.get("PYTHONPATH"))))


@pytest.fixture(autouse=True)
def no_unasked_failures(request, tmp_path_factory, monkeypatch):
    """stepsight keeps its exceptions from the job, so a test would not see them. Here each one fails the test.

    That holds in the test's subprocesses too. The mark `provokes` names the kinds of exception that a test asks for.
    """
    log = tmp_path_factory.mktemp("failures") / "log.jsonl"
    log.touch()
    monkeypatch.setenv("TEST_FAILURE_LOG", str(log))
    yield
    asked = {kind for mark in request.node.iter_markers("provokes") for kind in mark.args}
    unasked = [each for each in map(json.loads, log.read_text().splitlines()) if each["kind"] not in asked]
    if unasked:
        pytest.fail(f"stepsight caught an unexpected {unasked[0]['kind']}: {unasked[0]['traceback']}", pytrace=False)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with W&B offline, no telemetry and none of the developer's settings."""
    monkeypatch.chdir(tmp_path)
    Annotation.phases.clear()
    if Path("/dev/nvidiactl").exists() and request.path.parent.name != "gpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "STEPSIGHT_")) and name not in ("STEPSIGHT_NSYS", "STEPSIGHT_NCU"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for kind in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / f"wandb-{kind.lower()}"))


@pytest.fixture
def token():
    """A secret to plant."""
    return f"tok{secrets.token_hex(12)}"


@pytest.fixture
def experiment(tmp_path, tmp_path_factory, monkeypatch):
    """Jobs log to it by default. Making a store takes seconds, so tests share one."""
    made = Experiment(f"sqlite:///{tmp_path_factory.getbasetemp() / 'mlflow.db'}", tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", made.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", made.name)
    return made


def _tool(name):
    try:
        return find_tool(name)
    except StepsightError as error:
        skip_outside_ci(str(error))


@pytest.fixture
def nsys():
    return _tool("nsys")


@pytest.fixture
def ncu():
    return _tool("ncu")


@pytest.fixture
def stand_in(ncu, monkeypatch):
    """Puts a stand-in for ncu's measuring in place. Call it to change its settings."""
    tools = StandIn(ncu)
    monkeypatch.setenv("STEPSIGHT_NCU", tools.path)
    return tools


@pytest.fixture
def recorded_nsys(nsys, monkeypatch):
    """The real nsys records, and a GPU's capture takes the place of what it exports."""
    export = unpack("gpt-bf16.sqlite", "recorded.sqlite").absolute()
    copy = f'for word; do case $word in --output=*) exec cp "{export}" "${{word#*=}}";; esac; done'
    monkeypatch.setenv("STEPSIGHT_NSYS", executable("bin/nsys", f'[ "$1" = export ] && {copy}\nexec "{nsys}" "$@"'))


@pytest.fixture
def live_source(monkeypatch):
    """An exporter on loopback, from which the test's jobs read live counters each second."""
    with exporter() as server:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", OURS)
        monkeypatch.setenv("STEPSIGHT_DCGM_URL", server.url)
        monkeypatch.setenv("STEPSIGHT_LIVE_INTERVAL_S", "1")
        yield server


@pytest.fixture
def site():
    """Runs jobs that take orders, and ends every process that they leave."""
    with ExitStack() as undo:
        made = Site(undo)
        yield made
        made.close()
