"""The callback in a real transformers Trainer."""

import json
import os
import pickle
import time
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper
from jobs.tiny_transformers import Model, Samples, Stream, trainer
from support import (
    EXAMPLES,
    JOBS,
    PYTHON,
    ROOT,
    STEPSIGHT,
    OfflineRun,
    phases_by_step,
    run,
    skip_outside_ci,
    spans,
    windows,
)
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

import stepsight
from stepsight import autoload
from stepsight.config.launch import LAUNCH_VARIABLE, Launch
from stepsight.huggingface import StepsightCallback
from stepsight.session.window import Window


@pytest.fixture
def launch(monkeypatch):
    """Call it to put this process in the state of a job under `stepsight run`."""
    monkeypatch.setattr(Trainer, "train", Trainer.train)
    monkeypatch.setattr(CallbackHandler, "add_callback", CallbackHandler.add_callback)
    monkeypatch.setattr("stepsight.huggingface.profilers", made := set())  # Not those of earlier tests.
    monkeypatch.setattr("stepsight.frontends.loop.profilers", made)

    def start(**fields):
        monkeypatch.setenv(LAUNCH_VARIABLE, Launch(**fields).to_environment()[LAUNCH_VARIABLE])
        autoload.add_to_transformers()

    return start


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


def test_an_epochs_last_update_can_have_fewer_micro_batches():
    trainer(StepsightCallback(skip=1, count=4), data=Samples(7), gradient_accumulation_steps=3).train()
    passes = {number: (names.count("data"), names.count("backward")) for number, names in phases_by_step().items()}
    assert passes == {1: (1, 1), 2: (1, 3), 3: (1, 1), 4: (1, 3)}


def test_a_stream_that_runs_dry_adds_no_step():
    trainer(StepsightCallback(skip=2, count=4), data=Stream()).train()
    assert spans() == [(2, 4)]


class FailingOptimizer(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        if self.calls == 5:
            raise KeyError("mine")


class FailingCallback(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise KeyError("mine")


@pytest.mark.parametrize("place", ["forward", "evaluation", "optimizer", "callback"])
def test_an_exception_closes_the_window_and_passes_through(place):
    model = Model(fail_at=5 if place in ("forward", "evaluation") else None)
    options = {"eval_strategy": "steps", "eval_steps": 4} if place == "evaluation" else {}
    failing = trainer(StepsightCallback(skip=2, count=5), model=model, **options)
    if place == "optimizer":
        failing.optimizer = FailingOptimizer(model.parameters())
    if place == "callback":
        failing.add_callback(FailingCallback)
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


def test_an_unchanged_script_is_profiled_by_each_tool_and_trains_the_same(nsys):
    results = {}
    for tool in ("none", "torch", "nsys"):
        Path(tool).mkdir()
        launcher = () if tool == "none" else (*STEPSIGHT, "run", "--tool", tool, "--skip", 2, "--count", 3, "--")
        run(*launcher, PYTHON, JOBS / "unchanged_transformers.py", cwd=tool)
        results[tool] = json.loads(Path(tool, "results.json").read_text())
    assert results["torch"] == results["nsys"] == results["none"]

    for tool in ("torch", "nsys"):
        (summary,) = windows(f"{tool}/stepsight-out")
        assert (summary["source"]["tool"], spans(f"{tool}/stepsight-out")) == (tool, [(2, 3)])
        assert list(summary["phases"]) == ["data", "to_device", "forward", "backward", "optimizer"]
        wandb_run = OfflineRun(tool)
        (row,) = wandb_run.rows("stepsight/step_ms")
        bars = wandb_run.table(row, "stepsight/charts/phases_host_table")
        assert {"forward", "backward", "optimizer"} < {bar["name"] for bar in bars}
        assert [row["train/global_step"] for row in wandb_run.rows("train/loss")] == [2, 4, 6, 8]


def test_under_the_launcher_a_subclass_resumes_and_pickles_without_stepsight(launch):
    trainer(max_steps=2, save_strategy="steps", save_steps=2).train()
    launch(flags={"skip": 4, "count": 2})
    resumed = trainer(kind=Generating, model=language_model(), data=PROMPTS)
    resumed.train()
    assert spans() == [(4, 2)]
    assert b"stepsight" not in pickle.dumps((resumed.callback_handler.callbacks, resumed.model))
    assert trainer().train(resume_from_checkpoint=True).global_step == 8
    assert spans() == [(4, 2), (4, 2)]


def test_under_the_launcher_a_callback_that_is_added_later_wins(launch, capsys):
    launch()
    training = trainer(max_steps=30)
    training.add_callback(own := StepsightCallback(skip=2, count=2))
    training.train()
    assert (spans(), len(own.summaries)) == ([(2, 2)], 1)
    assert "warning" not in capsys.readouterr().err


def test_under_the_launcher_a_scripts_profiler_wins(launch):
    class Marking(Trainer):
        def training_step(self, *args, **kwargs):
            with profiler.step():
                return super().training_step(*args, **kwargs)

    launch()
    with stepsight.Profiler(skip=2, count=2) as profiler:
        trainer(kind=Marking, max_steps=30).train()
    assert spans() == [(2, 2)]


def test_a_trial_writes_and_removes_no_checkpoint_and_a_repeat_starts_no_tracker(launch):
    class Saving(TrainerCallback):
        def on_save(self, *args, **kwargs):
            raise AssertionError("there is no checkpoint to look at")

    best = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best |= {"load_best_model_at_end": True}
    trainer(max_steps=2, **best).train()
    before = sorted(Path("trainer").rglob("*"))
    launch(flags={"skip": 2, "count": 1}, no_checkpoints=True, repeat=True)
    trial = trainer(Saving(), max_steps=4, save_total_limit=1, report_to="tensorboard", **best)
    trial.train(resume_from_checkpoint=True)
    assert spans() == [(2, 1)]
    assert sorted(Path("trainer").rglob("*")) == before
    assert not list(Path().rglob("*tfevents*"))


PROMPTS = [{"input_ids": torch.tensor([1, 2, 3])}] * 16


def language_model():
    sizes = {"vocab_size": 8, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0))


class Generating(Trainer):
    """Trains on its own completions, which it makes and scores where TRL's GRPO does."""

    def _prepare_inputs(self, inputs):
        texts = self.model.generate(**super()._prepare_inputs(inputs), min_new_tokens=4, max_new_tokens=4)
        time.sleep(0.05)
        return {"input_ids": texts, "labels": texts}


def test_a_subclasss_generation_and_scoring_are_not_copies():
    callback = StepsightCallback(skip=2, count=2)
    generating = trainer(callback, kind=Generating, model=language_model(), data=PROMPTS)
    generating.train()
    named = [name for name in phases_by_step()[2] if name not in ("forward", "prepare_inputs")]
    assert named == ["data", "to_device", "generate", "backward", "optimizer"]
    assert callback.summaries[0].phases["prepare_inputs"].host_ms >= 2 * 50
    assert "generate" not in vars(generating.model)


def test_real_grpo_has_a_phase_for_generation_and_one_for_its_rewards():
    if not (trl := ROOT / ".trl").is_dir():
        skip_outside_ci("needs TRL, which `make test` puts in .trl.")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = (*STEPSIGHT, "run", "--tool", "torch", "--skip", 2, "--count", 2, "--", PYTHON, JOBS / "grpo.py")
    run(*command, env=offline | {"PYTHONPATH": os.pathsep.join((os.environ["PYTHONPATH"], str(trl)))})
    (summary,) = windows()
    ms = {name: phase["host_ms"] for name, phase in summary["phases"].items()}
    assert ms["prepare_inputs"] >= 2 * 50
    assert ms["generate"] > ms["to_device"]
    assert (summary["compute"]["recomputed_flops"], ms["backward"] > 0, ms["optimizer"] > 0) == (0, True, True)


class Engine:
    """Stands in for DeepSpeed's, behind accelerate's real wrapper."""

    def set_gradient_accumulation_boundary(self, is_boundary):
        pass

    def backward(self, loss):
        loss.backward()

    def step(self):
        with stepsight.annotate("engine"):
            time.sleep(0.001)


def test_deepspeeds_update_inside_backward_is_the_optimizers():
    class UseEngine(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            training.accelerator.deepspeed_engine_wrapped = wrapper = DeepSpeedEngineWrapper(Engine())
            training.accelerator.backward = wrapper.backward

    training = trainer(UseEngine(), StepsightCallback(skip=2, count=2))
    training.train()
    assert phases_by_step()[2] == ["data", "forward", "to_device", "forward", "backward", "optimizer", "engine"]


@pytest.mark.parametrize(("package", "version"), [(transformers, "4.45.2"), (accelerate, "0.29.3"), (torch, "2.3.1")])
def test_a_version_that_is_too_old_is_named_and_the_job_goes_on(package, version, monkeypatch, capsys):
    training = trainer(StepsightCallback(skip=None), max_steps=1)
    monkeypatch.setattr(f"{package.__name__}.__version__", version)
    assert training.train().global_step == 1
    assert f"{package.__name__} {version} is older than" in capsys.readouterr().err


def test_a_slow_checkpoint_and_an_evaluation_are_in_the_runs_account():
    class SlowSaving(Trainer):
        def save_model(self, *args, **kwargs):
            time.sleep(1.5)
            super().save_model(*args, **kwargs)

    options = {"save_strategy": "steps", "save_steps": 25, "eval_strategy": "steps", "eval_steps": 30}
    data = Samples(80, delay=0.002)
    trainer(StepsightCallback(skip=None), kind=SlowSaving, data=data, max_steps=40, **options).train()
    (file,) = Path("stepsight-out").glob("run-*.json")
    account = json.loads(file.read_text())
    assert 24 in [stall["step"] for stall in account["stalls"] if "checkpoint" in stall["cause"]]
    parts = account["time"]
    assert (parts["checkpoint"] >= 1.5, parts["validation"] >= 0.3, parts["data"] >= 0.1) == (True, True, True)
