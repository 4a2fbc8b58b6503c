"""A real job's window says how the job is set up."""

import time
from pathlib import Path

import pytest
import torch
import transformers
from pasting import Module, Net, batches, fit, language_model, texts, train, trainer_options
from support import wait_for
from torch import nn

import stepsight.analysis
from stepsight import Profiler, huggingface, lightning, profiled, summarize
from stepsight.analysis.job import Job, TransformersModel, job_of
from stepsight.capture.model import setup
from stepsight.frontends.setup import lightning_setup, transformers_setup


@pytest.fixture
def recorded(monkeypatch):
    """Gives the `Job` that the rules get for the only window."""
    jobs = []
    monkeypatch.setattr(stepsight.analysis, "job_of", lambda *given: jobs.append(job_of(*given)) or jobs[-1])

    def read() -> Job:
        (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
        summarize(file)
        return jobs[-1]

    return read


def has(job, **expected):
    assert {name: getattr(job, name) for name in expected} == expected


def test_lightning_around_a_transformers_model(recorded):
    module = Module(language_model(attn_implementation="eager"), lambda model: torch.optim.AdamW(model.parameters()))
    callbacks = [lightning.StepsightCallback(skip=0, count=2)]
    fit(module, texts(), callbacks=callbacks, precision="bf16-mixed", gradient_clip_val=1, accumulate_grad_batches=2)
    llama = TransformersModel("LlamaForCausalLM", "net", "eager", has_sdpa=True, has_static_cache=True)
    has(job := recorded(), framework="lightning", precision="bf16-mixed", clipping="norm", accumulates=True)
    has(job, transformers_model=llama, vocabulary=101, is_compiled=False, generator=None, trains=True)
    has(job, entry="model", entry_path="net", entry_class="LlamaForCausalLM")
    has(job, optimizer="AdamW", optimizer_is_fused=False, optimizer_is_torchs=True, optimizer_can_fuse=True)


def test_the_transformers_trainer(recorded):
    args = transformers.TrainingArguments(**trainer_options(gradient_checkpointing=True))
    train(language_model(), args, texts(), callbacks=[huggingface.StepsightCallback(skip=1, count=1)])
    has(job := recorded(), framework="transformers", precision="32-true", accumulates=False, filters_nan_losses=True)
    has(job, optimizer="AdamW", optimizer_is_fused=True, trainer_made_optimizer=True, entry="model")
    assert (job.transformers_model.attention, job.transformers_model.is_checkpointed) == ("sdpa", True)
    assert job.recorded["transformers_version"] == transformers.__version__
    assert getattr(args, job.checkpointing_option)


def test_a_compiled_loop_under_autocast(recorded):
    net, other = Net(), nn.Linear(99, 99)
    model, optimizers = torch.compile(net, backend="eager"), [torch.optim.Adam(other.parameters())]
    optimizers.append(torch.optim.SGD(net.parameters()))
    with Profiler(skip=1, count=1) as profiler:
        for batch in profiler.steps(batches()):
            with torch.autocast("cpu", torch.bfloat16):
                model(**batch)["loss"].backward()
    has(job := recorded(), framework="loop", precision="bf16-mixed", is_compiled=True, entry="model", trains=True)
    has(job, optimizer="SGD", transformers_model=None, vocabulary=None)


def test_a_loop_that_calls_generate(recorded):
    model = language_model()
    with Profiler(skip=1, count=1) as profiler:
        for batch in profiler.steps(batches(data=texts())):
            model.generate(batch["input_ids"], max_new_tokens=2)
    has(recorded(), generator="transformers", trains=False, is_compiled=False, optimizer=None)


def test_a_server_that_calls_generate(recorded):
    model = language_model()
    model.lm_head.register_forward_hook(lambda *_: time.sleep(0.05))

    @profiled(skip=0, count=3, trackers=[])
    def handler():
        model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=3)

    wait_for(lambda: handler() or handler.summaries)
    handler.close()
    has(job := recorded(), framework="serving", generator="transformers", vocabulary=101)
    assert job.transformers_model.has_static_cache


@pytest.mark.parametrize(("calls", "entry"), [(lambda net: net, "builtin"), (lambda net: net.forward, "parts")])
def test_a_model_that_compiling_in_place_would_miss(recorded, calls, entry):
    model = Net().layers
    with Profiler(skip=1, count=1) as profiler:
        for batch in profiler.steps(batches()):
            calls(model)(batch["x"])
    has(recorded(), entry=entry)


def test_lightning_clips_by_value_or_by_itself():
    module = Module(Net())
    trainer = fit(module, gradient_clip_val=1, gradient_clip_algorithm="value")
    assert lightning_setup(trainer, "fit")["clipping"] == "value"
    assert lightning_setup(fit(Module(Net())), "fit")["clipping"] is None
    module.automatic_optimization = False
    assert lightning_setup(trainer, "fit")["clipping"] == "own"


def test_an_optimizer_that_the_trainer_was_given_is_not_taken_for_its_own():
    net = Net()
    trainer = train(net, optimizers=(torch.optim.AdamW(net.parameters()), None))
    assert transformers_setup(trainer)["trainer_made_optimizer"] is False


def test_sparse_gradients_rule_out_a_fused_optimizer():
    model = nn.Embedding(4, 4, sparse=True)
    assert setup.optimizer_facts([model], [torch.optim.SGD(model.parameters())])["optimizer_can_fuse"] is False


@pytest.mark.provokes("ZeroDivisionError")
def test_a_failure_to_describe_the_model_costs_only_those_facts(recorded, monkeypatch, capsys):
    monkeypatch.setattr(setup, "model_facts", lambda models: 1 / 0)
    fit(Module(Net()), callbacks=[lightning.StepsightCallback(skip=1, count=1)])
    has(recorded(), framework="lightning", optimizer="SGD", entry=None)
    assert "stepsight: warning" not in capsys.readouterr().err
