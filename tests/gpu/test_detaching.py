"""CUPTI is detached after a torch window, wherever that is safe."""

import json

import pytest
from support import JOBS, PYTHON, run, script, windows

from stepsight.capture.torch.cupti import LINGERS


def job(mode, count=4, **env):
    """Whether CUPTI was attached after each window."""
    return json.loads(run(PYTHON, JOBS / "many_windows.py", mode, count, env=env).stdout)


@pytest.mark.parametrize("mode", ["plain", "graphs-between", "pinning-loader"])
def test_every_window_after_a_detach_is_whole(mode):
    assert job(mode, 6) == [False] * 6
    assert [summary["gpu"]["kernel_count"] for summary in windows()] == [6] * 6
    assert not any(LINGERS in summary["notes"] for summary in windows())


def test_it_is_detached_in_the_pauses_of_a_thread_that_calls_cuda():
    assert job("thread-with-pauses", 6) == [False] * 6
    assert [summary["gpu"]["kernel_count"] for summary in windows()] == [6] * 6


@pytest.mark.parametrize(("mode", "thread"), [("busy-thread", "copier"), ("nccl", "pt_nccl_watchdg")])
def test_it_stays_attached_beside_a_thread_that_could_call_cuda_and_names_it(mode, thread):
    assert job(mode) == [True] * 4
    assert [thread in str(summary["notes"]) for summary in windows()] == [True] * 4


def test_it_is_detached_after_an_ordinary_lightning_window():
    """With a pinned loader, W&B and a progress bar. Naming the cluster environment keeps MPI from starting."""
    fit = f"""
        import sys, torch, lightning.pytorch as pl
        from lightning.pytorch.plugins.environments import LightningEnvironment
        from stepsight.lightning import StepsightCallback
        sys.path.insert(0, {str(JOBS)!r})
        from tiny import loader, model_class

        options = {{"max_epochs": 1, "plugins": [LightningEnvironment()], "logger": pl.loggers.WandbLogger()}}
        trainer = pl.Trainer(callbacks=[StepsightCallback(every=30)], **options)
        trainer.fit(model_class(pl)(), loader(60, num_workers=2, pin_memory=True))
    """
    run(PYTHON, script(fit))
    assert [[note for note in summary["notes"] if "stays attached" in note] for summary in windows()] == [[], []]


def test_it_stays_attached_once_a_window_has_held_a_graph():
    assert job("graph-in-first") == [True] * 4
    assert [LINGERS in summary["notes"] for summary in windows()] == [False, True, True, True]


@pytest.mark.parametrize(("value", "attached"), [("0", True), ("1", False)])
def test_the_jobs_own_choice_holds(value, attached):
    assert job("plain", TEARDOWN_CUPTI=value) == [attached] * 4
    assert [summary["gpu"]["kernel_count"] for summary in windows()] == [6] * 4
