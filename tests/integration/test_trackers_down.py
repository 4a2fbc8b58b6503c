"""Trackers that hang, refuse or are missing: the job goes on, and its results can be logged later."""

import re
import shlex
from pathlib import Path

import pytest
from stores import Board, broken_server
from support import DATA, PYTHON, STEPSIGHT, run, script, windows

from stepsight.live.reading import Activity, Reading
from stepsight.trackers.base import Context
from stepsight.trackers.mlflow import MlflowTracker

pytestmark = pytest.mark.provokes("StepsightError")

SUMMARY = DATA / "summary-v1.json"
JOB = """
    import sys, stepsight, stepsight.trackers.base
    stepsight.trackers.base.BaseTracker.final_wait_s = {patience_s}
    {before}
    for _ in stepsight.Profiler(skip=1, count=1, every=2, trackers={trackers}).steps(range(6)):
        pass
    sys.exit(7)
"""


def job(trackers, before="", patience_s=60, **env):
    """Gives the one warning."""
    done = run(PYTHON, script(JOB.format(**locals())), status=7, env=env, timeout=200)
    assert len(windows()) == 3
    (warning,) = re.findall("stepsight: warning: .*", done.stderr)
    return warning, done.stderr


def advised(warning):
    return shlex.split(warning.partition("stepsight summarize")[2])


@pytest.mark.parametrize(("status", "patience_s"), [(None, 1), (403, 60)], ids=["hangs", "refuses"])
def test_mlflow_down_loses_nothing_and_tells_no_secret(experiment, token, status, patience_s):
    run_id = experiment.new_run("FINISHED")
    with broken_server(status) as host:
        uri = f"http://user:{token}@{host}"
        warning, said = job(["mlflow", "tensorboard"], "", patience_s, MLFLOW_TRACKING_URI=uri, MLFLOW_RUN_ID=run_id)
    assert token not in said
    assert not [file for file in Path().rglob("*") if file.is_file() and token.encode() in file.read_bytes()]
    assert len(Board(next(Path("stepsight-out/tensorboard").iterdir())).series("stepsight/step_ms")) == 3

    run(*STEPSIGHT, "summarize", *advised(warning))
    (logged,) = experiment.runs()
    assert (logged.status, logged.windows()) == ("FINISHED", windows()[:1])


def test_a_run_that_could_not_be_started_is_started_later(experiment):
    with broken_server(403) as host:
        warning, _ = job(["mlflow"], MLFLOW_TRACKING_URI=f"http://{host}")
    run(*STEPSIGHT, "summarize", *advised(warning))
    (logged,) = experiment.runs()
    assert (logged.status, logged.windows()) == ("FINISHED", windows()[:1])


def test_a_folder_that_cannot_be_written_loses_nothing():
    (blocker := Path("stepsight-out/tensorboard")).parent.mkdir()
    blocker.touch()
    warning, _ = job(["tensorboard"])
    blocker.unlink()
    run(*STEPSIGHT, "summarize", *(arguments := advised(warning)))
    assert Board(arguments[-1]).series("stepsight/first_step") == [(1, 1)]


@pytest.mark.parametrize("name", ["mlflow", "tensorboard"])
def test_a_missing_package_is_named(name):
    warning, _ = job([name], f"sys.modules.update(dict.fromkeys([{name!r}, 'tensorboardX']))")
    assert f"pip install {name}" in warning


def test_live_readings_that_failed_go_with_the_next(experiment, capsys):
    tracker = MlflowTracker(Context(), experiment.uri, run_id := experiment.new_run())
    for step, change in enumerate((experiment.client.delete_run, experiment.client.restore_run)):
        change(run_id)
        tracker.log_live(Reading({"gpu": Activity(25.0)}, 1.0, step, step, step, 1.7e9 + step))
        tracker.wait()
    assert "could not log live counters to MLflow" in capsys.readouterr().err
    assert experiment.runs()[0].series("stepsight/live/tensor_active_pct") == [(0, 25), (1, 25)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--mlflow", "abc123"), "MLflow run abc123"),
        (("--mlflow", "a b"), "must be a run's id"),
        (("--tensorboard", SUMMARY), "a folder that can be written"),
        (("--tensorboard", "s3://bucket/logs"), "a local folder"),
        (("--tensorboard", "board", "--key-prefix", "../x"), "--key-prefix"),
    ],
)
def test_a_bad_target_is_a_short_error(experiment, arguments, cause):
    done = run(*STEPSIGHT, "summarize", SUMMARY, *arguments, status=2)
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_no_empty_store_is_made_and_the_other_trackers_still_get_the_results():
    done = run(*STEPSIGHT, "summarize", SUMMARY, "--mlflow", "abc", "--tensorboard", "board", status=2)
    assert "there is no MLflow store" in done.stderr
    assert [file.name for file in Path().iterdir()] == ["board"]
    assert "stepsight/step_ms" in Board("board").keys


def test_an_address_from_the_browser_names_the_server_and_keeps_its_secret(token):
    with broken_server(404) as host:
        address = f"http://user:{token}@{host}/#/experiments/1/runs/abc123/artifacts"
        done = run(*STEPSIGHT, "summarize", SUMMARY, "--mlflow", address, status=2)
    assert "MLflow run abc123: MlflowException" in done.stderr
    assert token not in done.stderr
