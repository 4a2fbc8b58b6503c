"""The cap on disk use, which removes only the captures that their own job has let go of."""

import threading
import time
from pathlib import Path

import pytest
from support import PYTHON, OfflineRun, run, script, windows

import stepsight
from stepsight.trackers.base import Context
from stepsight.trackers.tensorboard.tracker import TensorBoardTracker

TINY_CAP = 1e-9


def record(skip=0, **options):
    with stepsight.Profiler(**{"skip": skip, "count": 1, "trackers": [], **options}) as profiler:
        list(profiler.steps(range(4)))


def steps_with_captures():
    return sorted(int(file.parent.name.split("-step")[1][:6]) for file in Path().glob("stepsight-out/*/*trace.json"))


def test_the_cap_keeps_summaries_and_the_newest_capture():
    for step in range(3):
        record(step, max_disk_gb=TINY_CAP)
    assert steps_with_captures() == [2]
    assert len(windows()) == len(list(Path("stepsight-out").glob("*/report.html"))) == 3
    assert "max_disk_gb" in windows()[-1]["notes"][-1]


def test_a_job_with_a_low_cap_leaves_the_captures_of_jobs_with_a_higher_one_or_none():
    for step, cap in enumerate([None, 5, TINY_CAP, TINY_CAP]):
        record(step, max_disk_gb=cap)
    assert steps_with_captures() == [0, 1, 3]


def test_each_capture_reaches_a_tracker_that_is_called_late():
    class Tracker(list):
        def log(self, summary, files):
            self.append(files[-1].name)

    with stepsight.Profiler(0, 1, every=1, max_disk_gb=TINY_CAP, upload_raw=True, trackers=[got := Tracker()]) as p:
        for step in p.steps(range(3)):
            time.sleep(5 * (step == 2))  # The first two analyses end before either is delivered.
    assert [name.endswith("trace.json") for name in got] == [True] * 3
    assert list(Path("stepsight-out").glob("*/.*")) == []


def test_a_capture_stays_until_a_slow_store_has_sent_it():
    class Slow(TensorBoardTracker):
        def send(self, summary, files):
            answering.wait(120)
            sent.append(files[-1].read_bytes())

    record(0, max_disk_gb=TINY_CAP)
    (capture,) = Path("stepsight-out").glob("*/*trace.json")
    answering, sent, content = threading.Event(), [], capture.read_bytes()
    store = Slow(Context(), "board")
    store.log(None, [capture.with_name("summary.json"), capture])
    record(1, max_disk_gb=TINY_CAP)
    answering.set()
    store.wait()
    record(2, max_disk_gb=TINY_CAP)
    assert (sent, steps_with_captures()) == ([content], [2])


@pytest.mark.parametrize(
    "job",
    [
        "wandb.init(); list(stepsight.Profiler(**options).steps(range(12)))",
        "handler = stepsight.profiled(**options)(time.sleep); [handler(0.1) for _ in range(12)]",
    ],
    ids=["the job's run", "a server's own run"],
)
def test_every_capture_reaches_wandb(job):
    options = {"skip": 0, "count": 1, "every": 3, "max_disk_gb": TINY_CAP, "upload_raw": True, "trackers": ["wandb"]}
    run(PYTHON, script(f"import time, stepsight, wandb\noptions = {options}\n{job}"))
    assert len(windows()) >= 3
    assert OfflineRun().uploaded() == [["host.trace.json", "report.html", "summary.json"]] * len(windows())
    assert list(Path("stepsight-out").glob("*/.*")) == []
