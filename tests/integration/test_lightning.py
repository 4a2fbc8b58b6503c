"""The callback on real Trainers."""

import copy
import csv
import pickle
import random
import signal
import time
from pathlib import Path

import lightning
import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from jobs.tiny import loader, model_class, trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from support import JOBS, PYTHON, OfflineRun, headline_step_ms, phases_by_step, run, spans, windows

from stepsight.lightning import StepsightCallback

Tiny = model_class(pl)
EVALUATION = ["data", "to_device", "forward"]
TRAINING = [*EVALUATION, "backward", "optimizer"]
CTRL_C_STATUS = 0 if lightning.__version__.startswith("2.3.") else 1  # There, fit returns as if it had ended.
both_packages = pytest.mark.parametrize("package", [pl, pytorch_lightning], ids=lambda package: package.__name__)


class Manual(Tiny):
    """Two optimizers, so global_step rises by two a batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            loss = self.net(batch).square().mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), lr=0.1) for index in (0, 2)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(4, 4, 8))


def test_arm_before_and_during_fit():
    callback = StepsightCallback(skip=None, count=2)

    class Arming(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 4:
                callback.arm()

    callback.arm()
    trainer(pl, callback, Arming(), limit_val_batches=0).fit(Tiny(), loader(8))
    assert spans() == [(0, 2), (5, 2)]


@both_packages
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_every_stage_of_both_packages(package, stage):
    callback = StepsightCallback(skip=2, count=3)
    runner = trainer(package, callback, limit_val_batches=0 if stage == "fit" else 1.0)
    getattr(runner, stage)(model_class(package)(), loader(8))
    assert phases_by_step() == dict.fromkeys((2, 3, 4), TRAINING if stage == "fit" else EVALUATION)
    assert [(summary.steps.stage, summary.steps.count) for summary in callback.summaries] == [(stage, 3)]
    assert not {"start", "stop"} & set(vars(runner.profiler))


def test_a_step_includes_its_fetch_its_copy_and_later_callbacks():
    class Slow(Tiny):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            time.sleep(0.02)
            return batch

        def on_train_batch_end(self, *args):
            time.sleep(0.03)

    batches = loader(6, collate_fn=lambda rows: time.sleep(0.01) or torch.stack(rows))
    trainer(pl, StepsightCallback(skip=2, count=1)).fit(Slow(), batches)
    (summary,) = windows()
    assert summary["phases"]["data"]["host_ms"] >= 10
    assert summary["phases"]["to_device"]["host_ms"] >= 20
    assert summary["steps"]["mean_ms"] >= 60


@pytest.mark.parametrize("model", [Tiny, Manual])
def test_loss_weights_and_random_state_are_unchanged(model):
    def outcome(*callbacks):
        pl.seed_everything(7)
        runner = trainer(pl, *callbacks, max_epochs=2, limit_val_batches=2, val_check_interval=3)
        runner.fit(trained := model(), loader(6, shuffle=True), loader(2))
        tensors = [*trained.losses, *trained.state_dict().values(), torch.rand(1)]
        return [tensor.tolist() for tensor in tensors], random.random(), np.random.random()

    assert outcome() == outcome(StepsightCallback(skip=2, count=3, every=5))
    assert spans() == [(2, 3), (7, 3)]


def test_accumulation_counts_batches(capsys):
    trainer(pl, StepsightCallback(skip=4, count=3), accumulate_grad_batches=2).fit(Tiny(), loader(10))
    assert phases_by_step() == {4: TRAINING[:-1], 5: TRAINING, 6: TRAINING[:-1]}
    assert windows()[0]["steps"]["global_step"] == 2
    assert "Use count=4" in capsys.readouterr().err


@pytest.mark.parametrize("compiled", [False, True])
def test_manual_optimization(compiled):
    model = torch.compile(Manual(), backend="eager") if compiled else Manual()
    trainer(pl, StepsightCallback(skip=3, count=2)).fit(model, loader(6))
    one_optimizer = ["backward", "forward", "optimizer", "forward"]
    assert phases_by_step() == dict.fromkeys((3, 4), EVALUATION + one_optimizer * 2)


def test_torch_compile():
    class Silent(Tiny):
        def training_step(self, batch):
            return self.net(batch).sum()

    trainer(pl, StepsightCallback(skip=3, count=2)).fit(torch.compile(Silent(), backend="aot_eager"), loader(6))
    assert [[name for name in names if name in TRAINING] for names in phases_by_step().values()] == [TRAINING] * 2


def test_an_optimizer_that_runs_its_closure_many_times():
    class Lbfgs(Tiny):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    trainer(pl, StepsightCallback(skip=0, count=1)).fit(model := Lbfgs(), loader(1))
    (phases,) = phases_by_step().values()
    assert phases.count("forward") == phases.count("backward") == len(model.losses) > 1
    assert phases[:6] == [*TRAINING, "forward"]


@pytest.mark.parametrize("check", [{"val_check_interval": 2}, {}], ids=["mid-epoch", "at-the-epochs-end"])
def test_validation_is_no_step_and_takes_none_of_the_window(check):
    class SlowValidation(Tiny):
        def validation_step(self, batch, batch_idx):
            time.sleep(0.4)

    runner = trainer(pl, StepsightCallback(skip=3, count=2), max_epochs=2, limit_val_batches=1, **check)
    runner.fit(SlowValidation(), loader(4 if not check else 5), loader(1))
    assert phases_by_step() == dict.fromkeys((3, 4), TRAINING)
    assert windows()[0]["steps"]["paused_ms"] >= 400


def test_a_long_validation_closes_the_window(monkeypatch):
    monkeypatch.setattr("stepsight.session.steps.MAX_PAUSE_S", 0)
    runner = trainer(pl, StepsightCallback(skip=1, count=4), limit_val_batches=1, val_check_interval=3)
    runner.fit(Tiny(), loader(6), loader(1))
    assert spans() == [(1, 2)]
    assert "paused" in windows()[0]["notes"][0]


def test_a_window_across_epochs_of_a_loader_with_no_length():
    trainer(pl, StepsightCallback(skip=3, count=3), max_epochs=2).fit(
        Tiny(), torch.utils.data.DataLoader(Stream(), None)
    )
    assert spans() == [(3, 3)]
    assert [names[-5:] for names in phases_by_step().values()] == [TRAINING] * 3


def test_a_step_that_fetches_for_itself():
    class Fetching(Tiny):
        def training_step(self, dataloader_iter):
            return self.net(next(dataloader_iter)[0]).sum()

    trainer(pl, StepsightCallback(skip=2, count=2)).fit(Fetching(), loader(6))
    assert phases_by_step() == {number: ["forward", "data", "forward", "backward", "optimizer"] for number in (2, 3)}


def test_a_batch_that_a_hook_skips_is_not_counted():
    class Skipping(Tiny):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    trainer(pl, StepsightCallback(skip=2, count=4), max_epochs=2).fit(Skipping(), loader(6))
    assert spans() == [(2, 3)]


@pytest.mark.parametrize(
    ("settings", "expected", "said"),
    [
        ({"skip": 8}, [(8, 3)], ""),
        ({"skip": 4}, [(6, 1)], "resumed inside the window"),
        ({"skip": 1}, [(7, 3)], ""),
        ({"skip": 1, "every": 7}, [(8, 3)], ""),
    ],
)
def test_steps_keep_their_numbers_after_a_resume(settings, expected, said, capsys):
    first = trainer(pl)
    first.fit(Tiny(), loader(6))
    first.save_checkpoint("first.ckpt")
    trainer(pl, StepsightCallback(count=3, **settings), max_epochs=2).fit(Tiny(), loader(6), ckpt_path="first.ckpt")
    assert spans() == expected
    assert said in capsys.readouterr().err


def test_a_subclass_keeps_the_hooks_of_another_callback_behind_it():
    epochs = []

    class Counting(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            epochs.append(trainer.current_epoch)

    class Both(StepsightCallback, Counting):
        pass

    trainer(pl, Both(skip=None), max_epochs=2).fit(Tiny(), loader(2))
    assert epochs == [0, 1]


def test_a_second_fit_counts_skip_from_its_own_first_step():
    fitting, model = trainer(pl, StepsightCallback(skip=2, count=3)), Tiny()
    fitting.fit(model, loader(8))
    fitting.fit_loop.max_epochs = 2
    fitting.fit(model, loader(8))
    assert spans() == [(2, 3), (10, 3)]


def test_a_resume_from_the_middle_of_an_epoch():
    saver = pl.callbacks.ModelCheckpoint(".", "middle", every_n_train_steps=4)
    trainer(pl, saver, enable_checkpointing=True, max_steps=5).fit(Tiny(), loader(10))
    runner = trainer(pl, StepsightCallback(skip=6, count=2), logger=pl.loggers.CSVLogger("logs"))
    runner.fit(Tiny(), loader(10), ckpt_path="middle.ckpt")
    assert phases_by_step() == dict.fromkeys((6, 7), TRAINING)
    with open(Path(runner.logger.log_dir, "metrics.csv")) as file:
        axis = [int(row["step"]) for row in csv.DictReader(file) if row["train_loss"]]
    assert windows()[0]["steps"]["global_step"] == axis[2]  # Lightning 2.3 resumes its loggers' axis one step early.


def test_a_tuners_trial_runs_are_no_steps():
    model, runner = Tiny(), trainer(pl, StepsightCallback(skip=2, count=2))
    model.lr = 0.1
    pl.tuner.Tuner(runner).lr_find(model, loader(8), num_training=6)
    assert spans() == []
    runner.fit(model, loader(8))
    assert spans() == [(2, 2)]


def test_beside_the_users_simple_profiler():
    theirs = pl.profilers.SimpleProfiler()
    runner = trainer(pl, StepsightCallback(skip=2, count=2), profiler=theirs)
    runner.fit(Tiny(), loader(6))
    assert runner.profiler is theirs
    assert len(theirs.recorded_durations["run_training_batch"]) == 6
    assert phases_by_step() == dict.fromkeys((2, 3), TRAINING)


def test_beside_the_users_pytorch_profiler():
    theirs = pl.profilers.PyTorchProfiler("theirs", "profile")
    trainer(pl, StepsightCallback(skip=2, count=2), profiler=theirs).fit(Tiny(), loader(8))
    assert "aten::linear" in next(Path("theirs").glob("*.json")).read_text()
    assert phases_by_step() == dict.fromkeys((2, 3), TRAINING)
    assert "torch profiler of its own" in windows()[0]["notes"][0]


def test_an_exception_passes_through_and_the_window_is_kept():
    error = RuntimeError("mine")

    class Failing(Tiny):
        def on_before_backward(self, loss):
            if self.global_step == 4:
                raise error

    with pytest.raises(RuntimeError) as raised:
        trainer(pl, StepsightCallback(skip=2, count=5)).fit(Failing(), loader(10))
    assert raised.value is error
    assert spans() == [(2, 2)]


@pytest.mark.parametrize(("name", "status", "count"), [("SIGINT", CTRL_C_STATUS, 2), ("SIGTERM", 0, 3)])
def test_a_signal_keeps_the_window(name, status, count):
    def default_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ("--callback", 2, 5, 0, "--signal", name, 4, "--wandb")
    run(PYTHON, JOBS / "tiny.py", *arguments, status=status, preexec_fn=default_sigint)
    assert spans() == [(2, count)]
    assert len(OfflineRun().rows("stepsight/step_ms")) == 1


def test_an_early_end(capsys):
    trainer(pl, StepsightCallback(skip=2, count=5), max_steps=4).fit(Tiny(), loader(10))
    trainer(pl, StepsightCallback(), max_steps=4).fit(Tiny(), loader(10))
    assert spans() == [(2, 2)]
    assert "fit ended after 4 steps, before its window at step 20" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp"])
def test_rank_zero_records_and_logs(strategy):
    done = run(PYTHON, JOBS / "tiny.py", "--callback", 2, 3, 0, "--strategy", strategy, "--wandb")
    assert spans() == [(2, 3)]
    assert "stepsight: warning" not in done.stderr
    assert [row["trainer/global_step"] for row in OfflineRun().rows("stepsight/step_ms")] == [2]


def test_other_loggers_get_the_scalars_and_a_test_keeps_apart_from_its_fit():
    runner = trainer(pl, StepsightCallback(skip=2, count=2), logger=pl.loggers.CSVLogger("logs"))
    runner.fit(model := Tiny(), loader(6))
    runner.test(model, loader(6))
    with open(Path(runner.logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    fit, test = sorted(windows(), key=lambda summary: summary["steps"]["stage"])
    for key, summary, step in (("stepsight/step_ms", fit, "2"), ("stepsight/test/step_ms", test, "6")):
        assert [(row["step"], float(row[key])) for row in rows if row[key]] == [(step, headline_step_ms(summary))]
    assert [row["step"] for row in rows if row["train_loss"]] == list("012345")


def test_the_trainer_can_be_copied_inside_a_window():
    class Copier(pl.Callback):
        def on_train_batch_end(self, runner, *args):
            self.copies = pickle.loads(pickle.dumps(runner.profiler)), copy.deepcopy(runner.callbacks[0])

    trainer(pl, StepsightCallback(skip=1, count=2), copier := Copier(), max_steps=4).fit(BoringModel())
    copier.copies[0].start("[Loop].train_dataloader_next")
    assert spans() == [(1, 2)]


@both_packages
def test_a_second_callback_stands_down(package, capsys):
    callbacks = StepsightCallback(skip=1, count=2), StepsightCallback(skip=3, count=2)
    trainer(package, *callbacks).fit(model_class(package)(), loader(6))
    assert spans() == [(1, 2)]
    assert "only a Trainer's first" in capsys.readouterr().err


@pytest.mark.parametrize(("package", "top"), [(pl, lightning), (pytorch_lightning, pytorch_lightning)])
def test_a_lightning_that_is_too_old_is_named_and_the_job_goes_on(package, top, monkeypatch, capsys):
    monkeypatch.setattr(top, "__version__", "2.2.5")
    trainer(package, StepsightCallback(skip=1, count=2)).fit(model_class(package)(), loader(4))
    assert "lightning 2.2.5 is older than 2.3" in capsys.readouterr().err
    assert spans() == [(1, 2)]


def test_nothing_is_added_or_recorded_unasked(monkeypatch):
    assert trainer(pl).callbacks == []
    monkeypatch.setenv("STEPSIGHT_DISABLE", "1")
    trainer(pl, StepsightCallback(skip=0, count=1)).fit(Tiny(), loader(2))
    assert list(Path().iterdir()) == []
