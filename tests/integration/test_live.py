"""Live counters through each front end, from an exporter on loopback to real trackers and the endpoint."""

import csv
import itertools
import re
import socket
import time
import urllib.request
from pathlib import Path

import pytest
from exporter import FIGURES, OTHER, OURS
from made_up_model import small_model
from prometheus_client.parser import text_string_to_metric_families
from support import DATA, JOBS, PYTHON, STEPSIGHT, OfflineRun, run, script, wait_for

import stepsight
from stepsight.config.options import Options
from stepsight.config.settings import make_settings
from stepsight.live.endpoint import Endpoint
from stepsight.live.history import read_live_file
from stepsight.live.reading import Activity, Reading, StepFigures

AXIS = "trainer/global_step"
LIVE = "stepsight/live/"


class Collector:
    def __init__(self):
        self.readings = []

    def log(self, summary, files):
        pass

    def log_live(self, reading):
        self.readings.append(reading)


def whole_run(logged, last_step):
    """The live rows, checked to cover every step and to hold the figures of the job's own GPU."""
    rows = sorted(logged.rows(LIVE + "seconds"), key=lambda row: row[LIVE + "last_step"])
    edges = [0] + [row[LIVE + "last_step"] for row in rows]
    assert [row[LIVE + "first_step"] for row in rows] == edges[:-1]
    assert edges[-1] == last_step
    assert len(rows) >= 2
    assert all({name: row[LIVE + name] for name in FIGURES} == FIGURES for row in rows)
    assert (LIVE + "*", AXIS) in [(metric.glob_name, metric.step_metric) for metric in logged.metrics]
    return rows


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()
    return {each.name: each for family in text_string_to_metric_families(text) for each in family.samples}


def test_lightning_logs_the_whole_run_on_its_own_axis(live_source):
    job = """
        import time, lightning.pytorch as pl, tiny
        from stepsight.lightning import StepsightCallback
        class Slow(pl.Callback):
            def on_train_batch_end(self, *args):
                time.sleep(0.1)
        callback, loggers = StepsightCallback(skip=None), [pl.loggers.WandbLogger(), pl.loggers.CSVLogger(".")]
        trainer = tiny.trainer(pl, callback, Slow(), logger=loggers, accumulate_grad_batches=2)
        trainer.fit(tiny.model_class(pl)(), tiny.loader(40))
    """
    run(PYTHON, script(f"import sys; sys.path.append({str(JOBS)!r})\nif True:{job}"))
    logged = OfflineRun()
    rows = whole_run(logged, 39)
    assert [row[AXIS] for row in rows] == [row[LIVE + "last_step"] // 2 for row in rows]
    assert [row[AXIS] for row in logged.rows("train_loss")] == list(range(20))
    (file,) = Path().glob("lightning_logs/*/metrics.csv")
    in_csv = [row for row in csv.DictReader(file.read_text().splitlines()) if row[LIVE + "seconds"]]
    assert [int(row["step"]) for row in in_csv] == [row[AXIS] for row in rows]


@pytest.mark.parametrize("logs", ["run.log({'loss': index})", "run.log({'loss': index}, step=index)", "pass"])
def test_a_loop_logs_the_whole_run_and_moves_no_row(live_source, logs):
    job = f"""
        import time, stepsight, wandb
        run = wandb.init()
        for index in stepsight.Profiler(skip=10, count=2).steps(range(40)):
            time.sleep(0.1)
            {logs}
        run.finish()
    """
    run(PYTHON, script(job))
    logged = OfflineRun()
    assert whole_run(logged, 39)[-1][LIVE + "step_ms"] >= 100
    assert len(logged.rows("stepsight/step_ms")) == 1
    assert [(row["_step"], row["loss"]) for row in logged.rows("loss")] == [(n, n) for n in range(40) if logs != "pass"]
    (file,) = Path("stepsight-out").glob("live-*.csv")
    saved = list(csv.DictReader(file.read_text().splitlines()))
    assert {(row["gpu"], row["tensor_active_pct"], row["tensor_tflops_estimate"]) for row in saved} == {
        (OURS, "25.0", "")
    }
    assert saved[-1]["last_step"] == "39"


def test_a_server_with_no_run_gets_one_for_its_live_counters(live_source):
    job = """
        import time, stepsight
        @stepsight.profiled(skip=None, trackers=["wandb"])
        def handler():
            time.sleep(0.1)
        for _ in range(35):
            handler()
    """
    run(PYTHON, script(job))
    rows = OfflineRun().rows(LIVE + "seconds")
    assert len(rows) >= 2
    assert rows[0][LIVE + "first_step"] <= 1  # The thread starts with the first call.
    assert all(a[LIVE + "last_step"] == b[LIVE + "first_step"] for a, b in itertools.pairwise(rows))
    assert (rows[-1][AXIS], rows[-1][LIVE + "sm_active_pct"]) == (34, 75)


def test_the_transformers_callback_logs_them_too(live_source):
    from jobs.tiny_transformers import Model, Samples
    from transformers import Trainer, TrainingArguments

    from stepsight.huggingface import StepsightCallback

    callback = StepsightCallback(skip=None, trackers=[collector := Collector()])
    arguments = TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, report_to=[])
    Trainer(Model(), arguments, train_dataset=Samples(15, delay=0.1), callbacks=[callback]).train()
    assert (collector.readings[0].first_step, collector.readings[-1].last_step) == (0, 14)


@pytest.mark.provokes("StepsightError")
def test_a_source_that_fails_leaves_a_hole_and_one_warning_and_is_read_again(live_source, capsys, monkeypatch, token):
    monkeypatch.setenv("STEPSIGHT_DCGM_URL", live_source.url.replace("//", f"//user:{token}@"))
    good, live_source.page = live_source.page, live_source.page.replace(OURS, OTHER)
    with stepsight.Profiler(skip=None, trackers=[collector := Collector()]) as profiler:
        for index in profiler.steps(range(1000)):
            time.sleep(0.05)
            if live_source.requests == 3 and live_source.page != good:
                live_source.page, mended_at = good, index
            if with_counters := [each for each in collector.readings if each.gpus]:
                break
    assert with_counters[0].last_step >= mended_at
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert f"doesn't list the job's GPU, {OURS}" in warning
    assert token not in warning


def test_a_source_that_hangs_holds_up_neither_the_steps_nor_the_end(live_source):
    live_source.page = None
    job = """
        import time, stepsight, stepsight.live.dcgm.exporter
        stepsight.live.dcgm.exporter.TIMEOUT_S = 3600
        with stepsight.Profiler(skip=None) as profiler:
            for index in profiler.steps(range(15)):
                time.sleep(0.1)
        print(index)
    """
    assert run(PYTHON, script(job), timeout=120).stdout == "14\n"
    assert live_source.requests == 1
    (file,) = Path("stepsight-out").glob("live-*.csv")
    assert all(each.steps.step_ms >= 100 and not each.gpus for each in read_live_file(file))


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine with no GPU")
def test_a_job_on_the_cpu_hears_of_counters_only_if_it_asked_for_them():
    job = script("""
        import stepsight, time
        for _ in range(2):
            with stepsight.Profiler(skip=None) as profiler:
                [time.sleep(0.1) for _ in profiler.steps(range(3))]
    """)
    assert "live" not in run(PYTHON, job).stderr
    asked = run(*STEPSIGHT, "run", "--tool", "torch", "--dcgm-url", "localhost:9", "--", PYTHON, job)
    assert asked.stderr.count("no live counters: the job used no GPU.") == 1


def test_a_job_serves_its_counters_and_window_on_the_next_free_loopback_port(live_source, capsys, monkeypatch):
    monkeypatch.setenv("STEPSIGHT_JOB", name := 'my "job"\\\n{é}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        with stepsight.Profiler(skip=1, count=2, prometheus=first, trackers=[]) as profiler:
            for _ in profiler.steps(range(2000)):
                time.sleep(0.05)
                if profiler.summaries and list(Path().glob("stepsight-out/live-*")):
                    break
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", capsys.readouterr().err)[1])
    found = scrape(port)
    assert port > first
    assert found["stepsight_live_tensor_active_ratio"][1:3] == ({"job": name, "rank": "0", "UUID": OURS}, 0.25)
    assert found["stepsight_live_pcie_rx_bytes_per_second"].value == 2e9
    assert found["stepsight_window_step_seconds"].value == pytest.approx(profiler.summaries[0].steps.mean_ms / 1e3)
    assert found["stepsight_step"].value > 2
    assert not {"stepsight_window_gpu_busy_ratio", "stepsight_live_tensor_estimated_flops"} & set(found)


def test_the_endpoint_gives_the_unprofiled_job():
    endpoint = Endpoint("127.0.0.1", 0, rank=0)
    endpoint.summary = stepsight.summarize(DATA / "resnet50.tuned.pt.trace.json.xz")
    found = scrape(endpoint.port)
    endpoint.close()
    expected = {"is_unprofiled": 1, "step_seconds": 0.022, "profiled_step_seconds": 0.0342, "gpu_busy_ratio": 0.953}
    assert {name: found[f"stepsight_window_{name}"].value for name in expected} == pytest.approx(expected, rel=0.01)


def test_the_endpoint_gives_a_real_window_and_drops_a_stale_reading():
    endpoint = Endpoint("127.0.0.1", 0, rank=3)
    endpoint.summary = summary = stepsight.summarize(DATA / "gpt-pageable.sqlite.xz")
    endpoint.reading = Reading({OURS: Activity(tensor_tflops_estimate=400)}, 5, 0, 1, 1, 0)
    found = scrape(endpoint.port)
    assert found["stepsight_window_copy_overhead_ratio"].value == pytest.approx(summary.copies.overhead_pct / 100)
    assert found["stepsight_live_tensor_estimated_flops"].value == 400e12
    assert {sample.labels["rank"] for sample in found.values()} == {"3"}
    endpoint.reading_expires = time.monotonic()
    assert not [name for name in scrape(endpoint.port) if "live" in name]
    endpoint.close()


def test_the_endpoint_gives_mfu_throughput_and_memory():
    endpoint = Endpoint("127.0.0.1", 0, rank=0)
    endpoint.summary = small_model()
    found = scrape(endpoint.port)
    endpoint.close()
    expected = {
        "mfu_ratio": 0.204,
        "samples_per_second": 800,
        "tokens_per_second": 409_600,
        "memory_peak_bytes": 20 << 30,
    }
    assert {name: found[f"stepsight_window_{name}"].value for name in expected} == pytest.approx(expected)


def test_the_endpoint_gives_a_readings_step_figures_with_no_gpu():
    endpoint = Endpoint("127.0.0.1", 0, rank=0)
    endpoint.reading = Reading({}, 5, 0, 1, 1, 0, StepFigures(20, 800, None, 40, 25, 1.5, 250))
    found = {name.removeprefix("stepsight_live_"): each.value for name, each in scrape(endpoint.port).items()}
    endpoint.close()
    expected = {"step_seconds": 0.02, "samples_per_second": 800, "mfu_ratio": 0.4, "data_wait_ratio": 0.25}
    assert found == pytest.approx(expected | {"memory_peak_bytes": 1.5e9})


def test_a_forked_worker_does_not_keep_the_port():
    job = """
        import os, psutil, stepsight, time
        def ports():
            return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        with stepsight.Profiler(skip=None, prometheus=0) as profiler, profiler.step():
            while not stepsight.live.endpoint._shared:
                time.sleep(0.01)
            if not os.fork():
                print(ports(), flush=True)
                os._exit(0)
            os.wait()
            print(ports())
    """
    assert run(PYTHON, script(job), timeout=120).stdout == "[]\n['127.0.0.1']\n"


@pytest.mark.provokes("StepsightError")
def test_an_address_that_cannot_be_bound_is_a_warning(capsys):
    said = []
    with stepsight.Profiler(skip=None, prometheus="192.0.2.1:9464") as profiler, profiler.step():
        wait_for(lambda: said.append(capsys.readouterr().err) or "can't be listened on" in "".join(said))
    assert "the job goes on" in "".join(said)


def settings(**given):
    return make_settings(Options(**given))


@pytest.mark.parametrize(
    ("given", "address"),
    [(True, ("127.0.0.1", 9464)), (False, None), ("8000", ("127.0.0.1", 8000)), ("[::]:80", ("::", 80))],
)
def test_addresses(given, address):
    assert settings(prometheus=given).prometheus == address


@pytest.mark.parametrize(
    "given",
    [{"prometheus": 70000}, {"prometheus": "http://x:1"}, {"live_interval_s": 0.1}, {"dcgm_url": "metrics.txt"}],
)
def test_a_bad_argument_is_refused_but_a_bad_variable_only_warns(given, monkeypatch, capsys):
    ((name, value),) = given.items()
    with pytest.raises(stepsight.StepsightError, match=name):
        settings(**given)
    usual = settings()
    monkeypatch.setenv(f"STEPSIGHT_{name.upper()}", str(value))
    assert settings() == usual
    assert f"STEPSIGHT_{name.upper()} is ignored" in capsys.readouterr().err
