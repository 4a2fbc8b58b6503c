"""integrations/dcgm and integrations/grafana, under the real Prometheus, promtool and Compose."""

import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
import yaml
from exporters import FIRST_UUID, PUBLIC, exporter
from support import DATA, EXAMPLES, PYTHON, ROOT, free_port, run, skip_outside_ci, wait_for

import stepsight
from stepsight.live.endpoint import Endpoint
from stepsight.live.reading import Activity, Reading, StepFigures

STACK = ROOT / "integrations" / "dcgm"
DASHBOARD = json.loads((ROOT / "integrations" / "grafana" / "stepsight.json").read_text())
PANELS = {panel["title"]: [target["expr"] for target in panel.get("targets", ())] for panel in DASHBOARD["panels"]}
T4_PAGE = PUBLIC / "metrics-t4-busy-no-help.txt"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    if not (path := shutil.which(name)):
        skip_outside_ci(f"{name} is not on PATH.")
    return path


@contextmanager
def background(name, *command, announces, **env):
    """Start a program, and give the loopback address that it announces."""
    log = Path(f"{name}.log")
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | env, start_new_session=True)
    try:
        pattern = re.compile(rf"{announces}(127\.0\.0\.1:\d+)")
        wait_for(lambda: process.poll() is not None or pattern.search(log.read_text()), timeout=180)
        assert process.poll() is None, log.read_text()
        yield pattern.search(log.read_text())[1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def prometheus(targets):
    """One with the shipped configuration, but only this test's targets. Gives a function that asks its API."""
    config = yaml.safe_load((STACK / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(STACK / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        job["static_configs"] = [{"targets": targets[job["job_name"]]}]
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    command = (program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb")
    listen = f"--web.listen-address=127.0.0.1:{free_port()}"
    with background("prometheus", *command, listen, announces='Listening on" address=') as address:
        wait_for(lambda: "Server is ready" in Path("prometheus.log").read_text())

        def ask(path, **arguments):
            with DIRECT.open(
                f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(arguments)}", timeout=30
            ) as answer:
                return json.load(answer)["data"]

        yield ask


def recorded_job():
    """What only a GPU gives: a real capture's window, and a reading with the FLOP/s estimate."""
    endpoint = Endpoint("127.0.0.1", free_port(), rank=0)
    endpoint.summary = stepsight.summarize(DATA / "gpt-pageable.sqlite.xz")
    endpoint.step = 4
    steps = StepFigures(40, 800, 409_600, 20, 5, 21, 4)
    endpoint.reading = Reading({"GPU-recorded": Activity(30, 80, 40, 20, 1, 300)}, 5, 0, 4, 4, 0, steps)
    return closing(endpoint)


def test_every_query_of_the_dashboard_returns_data(monkeypatch):
    program("prometheus")
    monkeypatch.setenv("STEPSIGHT_JOB", "recorded")
    with ExitStack() as stack:
        exporters = [stack.enter_context(exporter())]
        exporters += [stack.enter_context(exporter(T4_PAGE))] if T4_PAGE.exists() else []
        example = background(
            "example",
            *(PYTHON, EXAMPLES / "train_lightning.py", "--steps", "1000000"),
            announces="http://",
            STEPSIGHT_JOB="example",
            STEPSIGHT_PROMETHEUS=str(free_port()),
            STEPSIGHT_DCGM_URL=f"http://{exporters[0]}",
            STEPSIGHT_LIVE_INTERVAL_S="1",
            CUDA_VISIBLE_DEVICES=FIRST_UUID,
            WANDB_MODE="disabled",
            OMP_NUM_THREADS="1",
        )
        recorded = stack.enter_context(recorded_job())
        jobs = [stack.enter_context(example), f"127.0.0.1:{recorded.port}"]
        ask = stack.enter_context(prometheus({"dcgm-exporter": exporters, "stepsight": jobs}))

        def values(expression, gpu=".*", job=".*"):
            query = expression.replace("$gpu", gpu).replace("$job", job)
            return [float(series["value"][1]) for series in ask("query", query=query)["result"]]

        def panel(title, **variables):
            return [value for expression in PANELS[title] for value in values(expression, **variables)]

        wait_for(lambda: values("up") == [1] * len(exporters + jobs))
        wait_for(lambda: panel("First step", job="example") and panel("Activity of the job's GPU", job="example"))

        queries = [expression for expressions in PANELS.values() for expression in expressions]
        assert queries and [expression for expression in queries if not values(expression)] == []
        choices = {}
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                choices[variable["name"]] = set(ask(f"label/{label}/values", **{"match[]": selector}))
        assert choices["job"] == {"example", "recorded"}
        assert choices["gpu"] > {FIRST_UUID, "GPU-recorded"}

        assert panel("GPU utilization and tensor activity", gpu=FIRST_UUID) == [0.98, 0.412345]
        assert panel("Copy traffic over PCIe", gpu=FIRST_UUID) == [24.5e9, 31e7]
        assert panel("Activity of the job's GPU", job="example") == pytest.approx([0.412345, 0.875, 0.3301])
        assert panel("First step", job="example") == [20]
        assert panel("Unprofiled step time", job="recorded") == [0.04]
        assert panel("GPU busy", job="example") == []
        assert panel("Copy overhead") == pytest.approx([recorded.summary.copies.overhead_pct / 100])

        # The own page's second GPU, and the T4, are busy with idle tensor cores.
        wait_for(lambda: len(ask("alerts")["alerts"]) == len(exporters))
        assert FIRST_UUID not in {alert["labels"]["UUID"] for alert in ask("alerts")["alerts"]}
        if T4_PAGE.exists():
            assert panel("GPU utilization and tensor activity", gpu="GPU-0.*") == [0.91, 0.005822]


def test_promtool_passes_the_configuration_and_the_alerts_unit_test():
    assert "1 rules found" in run(program("promtool"), "check", "config", STACK / "prometheus.yml").stdout
    assert "SUCCESS" in run(program("promtool"), "test", "rules", STACK / "alerts_test.yml").stdout


def test_compose_passes_the_stack_and_its_parts_agree():
    done = run(program("docker-compose"), "-f", STACK / "compose.yaml", "config", "--format", "json")
    services = json.loads(done.stdout)["services"]
    dcgm, server, grafana = (services[name] for name in ("dcgm-exporter", "prometheus", "grafana"))
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    files = {mount["target"]: Path(mount["source"]).read_text() for mount in mounts}
    assert all(re.search(r":v?\d+\.\d+\.\d+", service["image"]) for service in services.values())

    assert (dcgm["cap_add"], files[dcgm["command"][1]]) == (["SYS_ADMIN"], (STACK / "counters.csv").read_text())
    (port,) = dcgm["ports"]
    flags = dict(flag.split("=") for flag in server["command"])
    config = yaml.safe_load(files[flags["--config.file"]])
    targets = {job["job_name"]: job["static_configs"][0]["targets"] for job in config["scrape_configs"]}
    assert targets["dcgm-exporter"] == [f"{port['host_ip']}:{port['published']}"] == ["127.0.0.1:9400"]
    assert all(str(Path(flags["--config.file"]).with_name(name)) in files for name in config["rule_files"])

    assert server["network_mode"] == grafana["network_mode"] == "host"
    assert flags["--web.listen-address"].split(":")[0] == grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    (source,) = yaml.safe_load(files["/etc/grafana/provisioning/datasources/stepsight.yml"])["datasources"]
    (provider,) = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/stepsight.yml"])["providers"]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert (str(Path(home).parent), json.loads(files[home])) == (provider["options"]["path"], DASHBOARD)
