"""The scoreboard in benchmarks/models: its command at tiny sizes, and its scores."""

import json
from dataclasses import replace

import pytest
from support import PYTHON, ROOT, run

from benchmarks.models.catalog import MODELS
from benchmarks.models.run import Run, load_job
from benchmarks.models.score import Outcome
from benchmarks.models.table import render

SCOREBOARD = (PYTHON, "-m", "benchmarks.models")


def test_a_run_times_each_fix_and_can_be_scored_again(tmp_path):
    out = tmp_path / "board"
    first = run(*SCOREBOARD, "checkpointed-gpt", "--tiny", "--out", out, cwd=ROOT)
    times = json.loads((out / "times.json").read_text())["models"]["checkpointed-gpt"]
    assert set(times) == {"as-written", "recomputation", "unfused-ops", "all-fixes"}
    assert all(len(each["rounds_ms"]) == 3 for each in times.values())
    assert "`recomputation`" in first.stdout

    (summary,) = out.glob("*/*/summary.json")
    assert json.loads(summary.read_text())["steps"]["baseline_ms"] > 0
    summary.unlink()
    assert run(*SCOREBOARD, "--rescore", "--out", out, cwd=ROOT).stdout == first.stdout


@pytest.mark.parametrize("name", MODELS)
def test_each_model_trains_or_serves_with_its_eager_fixes(name):
    model = MODELS[name]
    choices = replace(model.choices.fixed(*model.fixes), compiled=False, tf32=False, tiny=True)
    finished = []
    Run(steps=2, after_last_step=finished.append).execute(load_job(model.job), choices)
    assert len(finished) == 1


def test_misses_count_against_the_scores():
    right = Outcome("right", False, 100, measured={"a": 40, "b": 20, "c": 1}, predicted={"b": 30, "a": 30})
    wrong = Outcome("wrong", False, 100, measured={"a": 50, "b": 5}, predicted={"other": 9, "b": 5})
    failed = Outcome("failed", False, failures=["as-written: out of memory"])
    tuned = Outcome("tuned", True, 50, predicted={"a": 2})
    text = render("a GPU", [right, wrong, failed, tuned])
    assert "| right | 100.0 | `b` | 30.0 | 20.0 | +50% |" in text
    assert "| `other` | 9.0 | - | no fix measured |" in text
    assert "| `a` | - | 50.0 | missed |" in text
    assert "for 1 of 3 models. Not for: wrong, failed." in text
    assert "the 3 gains of 10% of the step or more is 50%" in text
    assert "tuned is 4.0% of its step" in text
    assert "Failed: failed, as-written: out of memory" in text
