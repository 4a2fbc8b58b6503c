"""Windows on demand in training."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from support import PYTHON, STEPSIGHT, run, script, spans, wait_for, windows

import stepsight
from stepsight.config.settings import Settings
from stepsight.session.triggers import Triggers


@pytest.mark.parametrize(
    ("options", "armed_at", "expected"),
    [
        ({"skip": None}, [], []),
        ({"skip": None}, [0, 9], [(1, 3), (10, 3)]),
        ({"skip": 10}, [2], [(3, 3), (10, 3)]),
        ({"skip": 10}, [7], [(8, 3)]),  # It takes the place of a window that it overlaps.
        ({"skip": 10}, [10], [(10, 3), (14, 3)]),  # It waits for the detail step.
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
    settings = Settings(slow_factor=2, cooldown_s=cooldown_s)
    triggers, asked = Triggers(settings, block_size=5), []
    for step, seconds in enumerate([9, 9, 1, 1, 1] + [1.9] * 15 + [4] * 5 + [1] * 50 + [3] * 5):
        triggers.add_step_time("steps", seconds)
        triggers.add_step_time("others", 50)
        if triggers.take():
            asked.append(step)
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


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user. Run it as root.")
def test_another_user_cannot_trigger(job):
    imports = "import os, psutil, stepsight.session.trigger_socket; from stepsight.cli.trigger import trigger"
    assert "another user's" in run(PYTHON, "-c", f"{imports}; os.setuid(65534); trigger({job.pid})", status=1).stderr
    time.sleep(1)  # The stranger did connect, and the job has had time to look.
    assert not list(Path("stepsight-out").glob("2*"))


def test_a_process_that_takes_no_triggers_is_left_alone():
    with subprocess.Popen(["sleep", "60"]) as process:
        assert "take triggers" in run(*STEPSIGHT, "trigger", process.pid, status=2).stderr
        assert process.poll() is None
        process.kill()
    for pid in (process.pid, 10**30):
        assert "no process" in run(*STEPSIGHT, "trigger", pid, status=2).stderr
