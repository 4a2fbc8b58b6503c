"""The lines to paste for precision, the optimizer, compiling and waits have their effect in real jobs."""

import gc
import os
from dataclasses import replace
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import transformers
from pasting import (
    Module,
    Net,
    assert_same_weights,
    batches,
    fit,
    language_model,
    lightning_options,
    lines_of,
    loop,
    paste,
    samples,
    serve,
    train,
    trainer_options,
    with_hook,
)
from torch import nn
from torch.utils.data import DataLoader

from stepsight.analysis import advice
from stepsight.analysis.advice import compiling, optimizer, pauses, precision, waits
from stepsight.analysis.job import Job, TransformersModel

LLAMA = TransformersModel("LlamaForCausalLM", has_static_cache=True)
BF16 = partial(advice.mixed_precision, has_bf16=True, uses_tf32=False)


@pytest.fixture
def compiled(monkeypatch):
    """The mode of each graph that was compiled. No kernels are made, which would take long."""
    modes, real = [], torch.compile

    def compile_quickly(function, *, mode=None, **options):
        return real(function, backend=lambda graph, inputs: modes.append(mode) or graph.forward)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    torch.compiler.reset()
    with mock.patch.dict(os.environ):
        yield modes
    torch.compiler.reset()


def on_cpu(lines):
    return [each.replace('"cuda"', '"cpu"') for each in lines]


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.3, **options)


def test_lightning_mixed_precision():
    lines, net = lines_of(BF16(Job(framework="lightning")), precision.LIGHTNING), Net()
    paste(lines, options=lightning_options(), Trainer=pl.Trainer)["trainer"].fit(Module(net), DataLoader(samples(), 4))
    assert net.computed_in == torch.bfloat16


def test_lightning_mixed_precision_for_a_fused_optimizer_that_is_clipped():
    job, net = Job(framework="lightning", clipping="norm", optimizer_is_fused=True), Net()
    lines = lines_of(BF16(job), precision.LIGHTNING, optimizer.CLIPPING_HOOK)
    names = paste(lines, options=lightning_options(gradient_clip_val=0.1), Trainer=pl.Trainer)
    module = Module(net, partial(adamw, fused=True))
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(module, precision="bf16-mixed", gradient_clip_val=0.1)
    names["trainer"].fit(with_hook(module, names["configure_gradient_clipping"]), DataLoader(samples(), 4))
    assert net.computed_in == torch.bfloat16


def test_transformers_mixed_precision():
    lines, net = lines_of(BF16(Job(framework="transformers")), precision.TRANSFORMERS), Net()
    train(net, paste(lines, options=trainer_options())["args"])
    assert net.computed_in == torch.bfloat16


@pytest.mark.parametrize("framework", ["loop", None])
def test_a_loops_mixed_precision(framework):
    lines, net = lines_of(BF16(Job(framework=framework)), precision.TRAIN), Net()
    paste(on_cpu(lines), batch=batches()[0], compute_loss=lambda batch: net(**batch)["loss"])
    assert (net.computed_in, net.layers[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("job", [Job(framework="serving"), Job(framework="loop", trains=False)])
def test_inference_in_mixed_precision(job):
    lines = on_cpu(lines_of(BF16(job), precision.INFER))
    output = serve(lambda inputs: paste(lines, model=nn.Linear(8, 2), inputs=inputs)["output"], torch.ones(8))
    assert output.dtype == torch.bfloat16


def test_a_generating_model_is_loaded_in_16_bits():
    language_model().save_pretrained("saved")
    lines = lines_of(BF16(Job(framework="serving", generator="transformers", transformers_model=LLAMA)), precision.LOAD)
    model = paste(lines, own=["saved"], LlamaForCausalLM=transformers.LlamaForCausalLM)["model"]
    tokens = serve(lambda prompt: model.generate(prompt, max_new_tokens=2), torch.ones(1, 3, dtype=torch.long))
    assert (model.dtype, tokens.shape) == (torch.bfloat16, (1, 5))


def fuse(lines, model, **options):
    return paste(lines, own=[model.parameters()], options=options)["optimizer"]


@pytest.mark.parametrize("framework", ["loop", None, "lightning", "transformers"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SGD", {"lr": 0.05, "momentum": 0.9}), ("Adam", {"betas": (0.5, 0.9)}), ("AdamW", {"weight_decay": 0.3})],
)
def test_a_fused_optimizer_keeps_the_jobs_arguments_and_results(framework, kind, options):
    def trained(make):
        made = make(net := Net())
        if framework == "lightning":
            fit(Module(net, lambda module: made))
        elif framework == "transformers":
            train(net, optimizers=(made, None))
        else:
            loop(net, optimizer=made)
        return net, made

    lines = lines_of(advice.fuse_optimizer(Job(framework=framework), kind), optimizer.FUSED)
    before, _ = trained(lambda net: getattr(torch.optim, kind)(net.parameters(), **options))
    after, fused = trained(partial(fuse, lines, **options))
    assert fused.param_groups[0]["fused"]
    assert_same_weights(before, after)


@pytest.mark.parametrize(("clipping", "precision"), [("norm", "bf16-mixed"), ("value", "bf16-mixed"), ("norm", "32")])
def test_lightning_clips_a_fused_optimizers_gradients_as_before(clipping, precision):
    fix = advice.fuse_optimizer(Job(framework="lightning", clipping=clipping), "SGD")
    made, hook = lines_of(fix, optimizer.FUSED, optimizer.CLIPPING_HOOK)
    options = {"precision": precision, "gradient_clip_val": 0.01, "gradient_clip_algorithm": clipping}
    before, after = Module(Net()), Module(Net(), partial(fuse, made, lr=0.05, momentum=0.9))
    fit(before, **options)
    trainer = fit(with_hook(after, paste(hook)["configure_gradient_clipping"]), **options)
    assert trainer.optimizers[0].defaults["fused"]
    assert_same_weights(before, after)


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_the_transformers_trainer_makes_a_fused_optimizer(kind):
    fix = advice.fuse_optimizer(Job(framework="transformers", trainer_made_optimizer=True), kind)
    options, before, after = trainer_options(learning_rate=0.01, weight_decay=0.3), Net(), Net()
    args = transformers.TrainingArguments(**options, optim="adamw_torch" if kind == "AdamW" else "sgd")
    train(before, args)
    if kind == "AdamW":
        trainer = train(after, paste(lines_of(fix, optimizer.TRAINER_ADAMW), options=options)["args"])
    else:
        lines = lines_of(fix, optimizer.TRAINER_OTHER)
        names = paste(lines, [after, args], {"train_dataset": samples()}, args=args, Trainer=transformers.Trainer)
        (trainer := names["trainer"]).train()
    assert trainer.optimizer.defaults["fused"]
    assert_same_weights(before, after)


COMPILES = pytest.mark.parametrize(
    ("advise", "mode"), [(advice.fuse_kernels, None), (advice.launch_less, "reduce-overhead")]
)


@COMPILES
@pytest.mark.parametrize("entry", ["model", "parts"])
def test_lightning_compiles_what_its_training_step_calls(compiled, advise, mode, entry):
    before, after = Module(Net()), Module(Net())
    fit(before)
    fix = advise(Job(framework="lightning", entry=entry, entry_path="net"))
    if entry == "model":
        paste(lines_of(fix, compiling.IN_PLACE), model=after)
    else:
        with_hook(after, paste(lines_of(fix, compiling.FUNCTION), compute_loss=Module.compute_loss)["compute_loss"])
    trainer = fit(after)
    trainer.save_checkpoint("saved.ckpt")
    assert set(compiled) == {mode}
    assert list(torch.load("saved.ckpt")["state_dict"]) == list(before.state_dict())
    assert_same_weights(before, after)


@COMPILES
def test_the_transformers_trainer_compiles(compiled, advise, mode):
    lines, before, after = lines_of(advise(Job(framework="transformers")), compiling.TRANSFORMERS), Net(), Net()
    train(before)
    train(after, paste(lines, options=trainer_options())["args"])
    assert set(compiled) == {mode}
    assert_same_weights(before, after)


@COMPILES
@pytest.mark.parametrize(
    ("job", "snippet"),
    [
        (Job(framework="loop", entry="model"), compiling.IN_PLACE),
        (Job(framework="loop", entry="parts"), compiling.FUNCTION),
        (Job(), compiling.WRAPPED),
    ],
)
def test_a_loop_compiles(compiled, advise, mode, job, snippet):
    before, after = Net(), Net()
    loop(before)

    def compute_loss(batch):
        return (after.layers(batch["x"])[:, 0] - batch["labels"]).square().mean()

    names = paste(lines_of(advise(job), snippet), model=after, compute_loss=compute_loss)
    loop(names["model"], compute_loss=names["compute_loss"] if job.entry == "parts" else None)
    assert set(compiled) == {mode}
    assert_same_weights(before, after)


@pytest.mark.parametrize(
    ("entry", "snippet"), [("model", compiling.IN_PLACE), ("builtin", compiling.WRAPPED), ("parts", compiling.FUNCTION)]
)
def test_a_handler_compiles(compiled, entry, snippet):
    inputs = list(batches()[0].values())[: 2 if entry == "model" else 1]
    model = Net() if entry == "model" else Net().layers
    expected = model(*inputs)
    lines = lines_of(advice.fuse_kernels(Job(framework="serving", entry=entry)), snippet)
    names = paste(lines, model=model, predict=lambda x: model[2](model[1](model[0](x))))
    called = names["predict" if entry == "parts" else "model"]
    torch.testing.assert_close(serve(lambda: called(*inputs)), expected)
    assert compiled == [None]


@pytest.mark.parametrize("framework", ["serving", "loop"])
def test_generate_uses_a_static_cache(framework):
    job = Job(framework=framework, trains=False, generator="transformers", transformers_model=LLAMA)
    model, prompt = language_model().eval(), torch.tensor([[5, 6, 7]])
    predict = partial(model.generate, max_new_tokens=4, return_dict_in_generate=True)
    before = predict(prompt)
    if job.is_serving:
        lines = lines_of(advice.launch_less(job), compiling.STATIC_CACHE, compiling.ONE_THREAD)
        after = serve(lambda: paste(lines, model=model, predict=predict, inputs=prompt)["output"])
    else:
        paste(lines_of(advice.fuse_kernels(replace(job, entry="model")), compiling.STATIC_CACHE), model=model)
        after = predict(prompt)
    assert any(isinstance(each, transformers.StaticCache) for each in after.values())
    assert torch.equal(before.sequences, after.sequences)


def test_lightning_logs_a_tensor():
    lines = lines_of(advice.read_less(Job(framework="lightning")), waits.LOG_TENSOR)

    def training_step(self, batch, batch_idx):
        self.latest = paste(lines, self=self, loss=self.net(**batch)["loss"])["loss"]
        return self.latest

    module = with_hook(Module(Net()), training_step)
    assert fit(module).callback_metrics["loss"] == module.latest


def test_the_transformers_trainer_stops_reading_each_loss():
    fix, before, after = advice.read_less(Job(framework="transformers", filters_nan_losses=True)), Net(), Net()
    with mock.patch.object(torch, "isnan", wraps=torch.isnan) as isnan:
        train(before)
        reads = isnan.call_count
        train(after, paste(lines_of(fix, waits.NO_NAN_FILTER), options=trainer_options())["args"])
    assert isnan.call_count == reads > 0
    assert_same_weights(before, after)


@pytest.mark.parametrize("framework", ["loop", None])
def test_a_loop_reads_its_loss_rarely(framework, capsys):
    once, each_step = lines_of(advice.read_less(Job(framework=framework)), waits.READ_RARELY)
    losses = paste(once)["losses"]
    for loss in DataLoader(torch.arange(250.0), batch_size=None):
        paste(each_step, losses=losses, loss=loss)
    assert capsys.readouterr().out.split() == ["49.5", "149.5"]


def test_the_collector_skips_what_exists_and_runs_less_often():
    threshold = gc.get_threshold()
    try:
        paste(lines_of(pauses.collect_less(Job()), pauses.FREEZE))
        assert gc.get_freeze_count() > len(gc.get_objects())
        assert gc.get_threshold()[0] > 10 * threshold[0]
    finally:
        gc.unfreeze()
        gc.set_threshold(*threshold)
