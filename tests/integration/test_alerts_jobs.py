"""Alerts from real jobs, read back from the trackers."""

import subprocess
from pathlib import Path

from stores import Board
from support import PYTHON, STEPSIGHT, OfflineRun, run, script, wait_for


def test_a_job_that_turns_slow_and_then_hangs_alerts_while_it_hangs(experiment):
    job = """
        import pathlib, sys, time, mlflow, stepsight, wandb
        def batches():
            for index in range(240):
                time.sleep(0.1 if index >= 200 else 0)
                yield index
        trackers = ["wandb", "mlflow", "tensorboard"]
        with wandb.init() as run, mlflow.start_run(), stepsight.Profiler(None, trackers=trackers) as profiler:
            for index in profiler.steps(batches()):
                time.sleep(0.02)
                run.log({"loss": index})
                if index == 239:
                    sys.stdin.read()
    """
    command = [*STEPSIGHT, "run", "--tool", "torch", "--alert-after-s", "2", "--", PYTHON, script(job)]
    with open("said", "w") as said, subprocess.Popen(command, stdin=subprocess.PIPE, stderr=said) as process:
        wait_for(lambda: any("stalled" in each.tags.get("stepsight/alert", "") for each in experiment.runs()))
    assert process.returncode == 0
    logged = OfflineRun()
    slow, stalled = logged.alerts
    assert (slow.title, stalled.title) == ("stepsight: The run has turned slow", "stepsight: The run has stalled")
    assert "waiting for data" in slow.text
    assert "Step 239 has been running" in stalled.text and "job.py:13" in stalled.text
    assert stalled.text in Path("said").read_text()
    assert "job.py:13" in Board(*Path().glob("*/tensorboard/*")).shown("stepsight/alert")
    assert [(row["_step"], row["loss"]) for row in logged.rows("loss")] == [(n, n) for n in range(240)]


def test_a_server_that_turns_slow_alerts_in_its_own_run():
    job = """
        import time, stepsight
        @stepsight.profiled(skip=None, trackers=["wandb"], alert_after_s=1)
        def answer(seconds):
            time.sleep(seconds)
        for seconds in [0.01] * 300 + [0.1] * 40:
            answer(seconds)
    """
    run(PYTHON, script(job))
    (alert,) = OfflineRun().alerts
    assert "turned slow" in alert.title and "answer" in alert.text
