"""The callback in a real transformers Trainer."""

import pytest
import torch
from jobs.tiny_transformers import Model, Samples, Stream, trainer
from support import EXAMPLES, PYTHON, STEPSIGHT, OfflineRun, phases_by_step, run, spans, windows

from stepsight.huggingface import StepsightCallback
from stepsight.session.window import Window


def test_a_step_is_an_update_with_its_fetch_and_training_is_unchanged():
    callback = StepsightCallback(skip=3, count=2)
    profiled = trainer(callback, data=Samples(64, delay=0.01), gradient_accumulation_steps=2)
    profiled.train()
    bare = trainer(gradient_accumulation_steps=2)
    bare.train()
    assert all(map(torch.equal, profiled.model.parameters(), bare.model.parameters()))
    assert set(vars(profiled)) == set(vars(bare))
    assert "backward" not in vars(profiled.accelerator)

    micro_batch = ["to_device", "backward"]
    steps = {number: [name for name in names if name != "forward"] for number, names in phases_by_step().items()}
    assert steps == {number: ["data", *micro_batch, *micro_batch, "optimizer"] for number in (3, 4)}
    (summary,) = callback.summaries
    assert summary.phases["data"].host_ms >= 2 * 4 * 10
    assert summary.steps.baseline_ms >= 40


def test_evaluation_saving_and_epoch_ends_are_left_out():
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 4}
    trainer(StepsightCallback(skip=2, count=4), data=Samples(10), **options).train()
    (summary,) = windows()
    assert spans() == [(2, 4)]
    assert summary["steps"]["paused_ms"] >= 300 > summary["window_ms"]


def test_a_stream_that_runs_dry_adds_no_step():
    trainer(StepsightCallback(skip=2, count=4), data=Stream()).train()
    assert spans() == [(2, 4)]


def test_an_exception_closes_the_window_and_passes_through():
    failing = trainer(StepsightCallback(skip=2, count=5), model=Model(fail_at=5))
    with pytest.raises(KeyError, match="mine"):
        failing.train()
    assert spans() == [(2, 2)]
    assert Window.active is None
    assert "training_step" not in vars(failing)


def test_steps_keep_their_numbers_after_a_resume_and_arm_works_before_training():
    trainer(max_steps=4, save_strategy="steps", save_steps=4).train()
    callback = StepsightCallback(skip=6, count=2)
    callback.arm()
    trainer(callback, StepsightCallback(skip=5)).train(resume_from_checkpoint=True)
    assert spans() == [(4, 2), (6, 2)]


def test_the_example_logs_beside_the_trainers_rows():
    run(PYTHON, EXAMPLES / "train_huggingface.py")
    wandb_run = OfflineRun()
    assert [row["train/global_step"] for row in wandb_run.rows("train/loss")] == [10, 20, 30]
    assert [row["stepsight/first_step"] for row in wandb_run.rows("stepsight/step_ms")] == [20]


def test_the_launcher_can_end_it_after_its_window(nsys):
    run(*STEPSIGHT, "run", "--skip", 2, "--stop-after-window", "--", PYTHON, EXAMPLES / "train_huggingface.py")
    assert (spans(), windows()[0]["source"]["tool"]) == ([(2, 5)], "nsys")
    assert not OfflineRun().rows("train/loss")
