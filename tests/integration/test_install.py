"""The package as users get it, away from the checkout."""

import shutil
from pathlib import Path

import pytest
import torch
from support import EXAMPLES, PYTHON, ROOT, OfflineRun, run, spans
from wandb_server import WandbServer

PIP = (PYTHON, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(source):
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, ROOT)
        (requirement,) = Path().glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = Path("site").absolute()
    run(*PIP, "install", *OFFLINE, "--target", site, requirement)
    env = {"PYTHONPATH": str(site)}
    assert run(PYTHON, "-c", "import stepsight; print(stepsight.__file__)", env=env).stdout.startswith(str(site))

    example = shutil.copy(EXAMPLES / "train_lightning.py", ".")
    run(site / "bin/stepsight", "run", "--tool", "torch", "--", PYTHON, example, env=env)
    assert spans() == [(20, 5)]
    assert OfflineRun().uploaded() == [["report.html", "summary.json"]]


def test_the_demo_goes_offline_without_a_key_and_names_its_recorded_capture(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with WandbServer(state=None) as server:
        done = run(PYTHON, EXAMPLES / "demo.py", env={"WANDB_BASE_URL": server.url})
    assert "step time" in done.stderr
    assert len(OfflineRun().rows("stepsight/step_ms")) == 1
    if not torch.cuda.is_available():
        assert "recorded capture" in done.stdout
        assert "1. Memory-bound kernels are not fused" in done.stdout and "model.gpt.compile()" in done.stdout
