"""Windows on demand in training, and the cap on disk use."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from support import PYTHON, STEPSIGHT, run, script, spans, wait_for, windows

import stepsight
from stepsight.retention import make_room
from stepsight.settings import make_settings
from stepsight.triggers import Triggers


@pytest.mark.parametrize(
    ("options", "armed_at", "expected"),
    [
        ({"skip": None}, [], []),
        ({"skip": None}, [0, 9], [(1, 3), (10, 3)]),
        ({"skip": 10}, [2], [(3, 3), (10, 3)]),
        ({"skip": 10}, [7], [(8, 3)]),  # It takes the place of a window that it overlaps.
        ({"skip": 10}, [10], [(10, 3), (13, 3)]),
        ({"skip": 2, "every": 8}, [8], [(2, 3), (9, 3), (18, 3)]),
        ({"skip": None, "every": 9}, [], [(9, 3), (18, 3)]),
    ],
)
def test_arm_starts_a_window_at_the_next_step(capfd, options, armed_at, expected):
    with stepsight.Profiler(count=3, trackers=[], **options) as profiler:
        for step in profiler.steps(range(22)):
            if step in armed_at:
                profiler.arm()
    assert spans() == expected
    assert "warning" not in capfd.readouterr().err


def test_a_slowdown_opens_a_window_with_the_slow_steps_as_its_baseline():
    with stepsight.Profiler(skip=None, count=2, slow_factor=4, trackers=[]) as profiler:
        for step in profiler.steps(range(50)):
            time.sleep(0.1 if step >= 30 or step == 22 else 0.005)
    (summary,) = windows()
    assert 32 < summary["steps"]["first"] <= 40
    assert summary["steps"]["baseline_ms"] >= 60
    assert "steps slowed from" in summary["notes"][0]


@pytest.mark.parametrize(("cooldown_s", "windows_asked"), [(600, [24]), (0, [24, 79])])
def test_the_cool_down(cooldown_s, windows_asked):
    settings = make_settings(None, 1, None, None, None, None, False, slow_factor=2, cooldown_s=cooldown_s)
    triggers, asked = Triggers(settings, block=5), []
    for step, seconds in enumerate([9, 9, 1, 1, 1] + [1.9] * 15 + [4] * 5 + [1] * 50 + [3] * 5):
        triggers.timed("steps", seconds)
        triggers.timed("others", 50)
        asked += [step] * bool(triggers.take())
    assert asked == windows_asked


LOOP = """
    import os, pathlib, time, stepsight
    with stepsight.Profiler(skip=None, count=2) as profiler:
        while not os.path.exists("enough"):
            with profiler.step():
                pathlib.Path("running").touch()
                time.sleep(0.02)
"""


@pytest.fixture
def job():
    with subprocess.Popen(["sh", "-c", '"$@"; true', "sh", PYTHON, script(LOOP)]) as process:
        wait_for(Path("running").exists)
        yield process
        Path("enough").touch()


def test_the_command_reaches_a_job_through_its_parent(job):
    for count in (1, 2):
        assert "Asked process" in run(*STEPSIGHT, "trigger", job.pid).stdout
        wait_for(lambda count=count: len(windows()) == count)
    assert all("`stepsight trigger` asked" in str(each["notes"]) for each in windows())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_cannot_trigger(job):
    imports = "import os, psutil, stepsight.inbox; from stepsight.cli.trigger import trigger"
    assert "another user's" in run(PYTHON, "-c", f"{imports}; os.setuid(65534); trigger({job.pid})", status=1).stderr
    time.sleep(1)  # The stranger did connect, and the job has had time to look.
    assert not Path("stepsight-out").exists()


def test_a_process_that_takes_no_triggers_is_left_alone():
    with subprocess.Popen(["sleep", "60"]) as process:
        assert "take triggers" in run(*STEPSIGHT, "trigger", process.pid, status=2).stderr
        assert process.poll() is None
        process.kill()
    for pid in (process.pid, 10**30):
        assert "no process" in run(*STEPSIGHT, "trigger", pid, status=2).stderr


def test_the_cap_keeps_summaries_and_the_newest_capture():
    for step in range(3):
        with stepsight.Profiler(skip=step, count=1, max_disk_gb=1e-9, trackers=[]) as profiler:
            list(profiler.steps(range(4)))
    (kept,) = Path("stepsight-out").glob("*/*trace.json")
    assert kept.parent.name.endswith("step000002")
    assert len(windows()) == len(list(Path("stepsight-out").glob("*/report.html"))) == 3
    assert "max_disk_gb" in windows()[-1]["notes"][-1]


def test_only_stepsights_own_oldest_captures_are_removed():
    def put(path, age_s, finished=True):
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        os.utime(file, (time.time() - age_s,) * 2)
        if finished:
            file.with_name("summary.json").write_text("{}")
        return file

    removed = [
        put("out/20260101-000000-fit-step000020/capture.nsys-rep", 9000),
        put("out/20260101-000001-serve-pid7-2/capture.pt.trace.json", 8000, finished=False),
        put("out/20260101-000003-step000020/capture.ncu-rep", 50),
    ]
    kept = [
        put("out/20260101-000002-serve-pid8/capture.pt.trace.json", 60, finished=False),  # Still being analysed.
        put("out/20260101-000004-ncu/capture.ncu-rep", 40),
        put("out/20260101-000005-step000030/capture.nsys-rep", 0),
        put("out/20260101-000000-fit-step000020/capture.sqlite", 10**6),  # The user's export.
        put("out/20260101-000000-fit-step000020/mine.nsys-rep", 10**6),
        put("out/keep-this-one/capture.nsys-rep", 10**6),
        put("out/capture.nsys-rep", 10**6),
        put("elsewhere/capture.nsys-rep", 10**6),
    ]
    Path("out/20250101-000000-step000001").symlink_to("../elsewhere")
    Path("out/20260101-000004-ncu/capture.nsys-rep").symlink_to("../../elsewhere/capture.nsys-rep")
    assert make_room(kept[2].parent, 3000 / 1e9) == 3
    assert [file.exists() for file in removed + kept] == [False] * 3 + [True] * 8
