"""The lines to paste for attention, sizes, layout and checkpointing have their effect in real jobs."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from pasting import (
    STEPS,
    Module,
    assert_same_weights,
    batches,
    language_model,
    lines_of,
    paste,
    run_in,
    serve,
    texts,
    train,
    trainer_options,
)
from torch import nn
from torch.nn import functional as F

from stepsight.analysis import advice
from stepsight.analysis.advice import attention, checkpointing, shapes
from stepsight.analysis.job import Job, TransformersModel

TRAINING = ["lightning", "transformers", "loop"]


def holding(net, framework, **facts):
    """The job's `model`, which under Lightning is a module around the transformers model, and the `Job`."""
    found = TransformersModel("LlamaForCausalLM", path="net" if framework == "lightning" else "", **facts)
    job = Job(framework=framework, vocabulary=101, transformers_model=found)
    return Module(net) if framework == "lightning" else net, job


@pytest.mark.parametrize("framework", [*TRAINING, "serving"])
def test_a_transformers_model_switches_to_sdpa(framework):
    net, prompt = language_model(attn_implementation="eager"), texts()[0]["input_ids"][None]
    expected = net(prompt).logits.detach()
    model, job = holding(net, framework, attention="eager", has_sdpa=True)
    paste(lines_of(advice.fuse_attention(job, fell_back=False), attention.TRANSFORMERS), model=model)
    torch.testing.assert_close(net(prompt).logits, expected)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        if framework == "serving":
            serve(lambda: net.generate(prompt, max_new_tokens=STEPS))
        else:
            run_in(framework, model, texts())
    assert sdpa.call_count == 2 * STEPS


@pytest.mark.parametrize("is_causal", [True, False])
def test_sdpa_gives_what_was_written_out(is_causal):
    q, k, v = torch.randn(3, 2, 4, 6, 8)
    mask = torch.ones(6, 6, dtype=torch.bool).tril(0 if is_causal else 2)
    expected = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v
    lines = lines_of(advice.fuse_attention(Job(), fell_back=False), attention.WRITTEN_OUT)
    masks = {"is_causal": is_causal, "mask": None if is_causal else mask}
    names = paste(lines, q=q, k=k, v=v, dropout=0.5, self=nn.Module().eval(), **masks)
    torch.testing.assert_close(names["output"], expected)


@pytest.mark.parametrize("framework", [*TRAINING, "serving"])
def test_a_transformers_vocabulary_is_padded_and_the_new_ids_are_never_generated(framework):
    net, prompt = language_model(tie_word_embeddings=True), texts()[0]["input_ids"][None]
    expected = net(prompt).logits.detach()
    model, job = holding(net, framework)
    paste(lines_of(advice.pad_sizes(job, {101: 128}, is_vocabulary=True), shapes.RESIZE), model=model)
    assert net(prompt).logits.shape[-1] == 128
    torch.testing.assert_close(net(prompt).logits[..., :101], expected)
    if framework != "serving":
        run_in(framework, model, texts())
    sampled = serve(lambda: net.eval().generate(prompt.expand(50, -1), do_sample=True, top_k=0, max_new_tokens=4))
    assert sampled.max() < 101


@pytest.mark.parametrize("bias", [True, False])
def test_a_padded_head_gives_the_same_logits_and_gradients(bias):
    head, hidden = nn.Linear(8, 101, bias=bias), torch.randn(2, 5, 8)
    lines = lines_of(advice.pad_sizes(Job(), {101: 128}, is_vocabulary=True), shapes.PAD_HEAD)
    names = paste(lines, head=head, hidden=hidden)
    losses = [F.cross_entropy(each.view(-1, 101), torch.arange(10)) for each in (head(hidden), names["logits"])]
    assert names["weight"].shape == (128, 8)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, list(head.parameters()))) for loss in losses))


class ConvNet(nn.Module):
    """`prepare` is the first thing that `forward` does."""

    def __init__(self, is_3d, prepare=lambda images: images):
        super().__init__()
        torch.manual_seed(0)
        self.prepare, self.conv = prepare, (nn.Conv3d if is_3d else nn.Conv2d)(2, 4, 2)

    def forward(self, images, labels=None):
        features = self.conv(self.prepare(images))
        self.has_channels_last = features.stride(1) == 1
        return {"loss": features.reshape(len(images), -1).square().mean()}


@pytest.mark.parametrize("is_3d", [False, True])
@pytest.mark.parametrize("framework", [*TRAINING, "serving", None])
def test_channels_last(framework, is_3d):
    data = [{"images": each} for each in torch.randn(16, 2, *[4] * (3 if is_3d else 2))]
    fix, before = advice.channels_last(Job(framework=framework), is_3d=is_3d), ConvNet(is_3d)
    if framework == "transformers":
        lines = lines_of(fix, shapes.CONVERT_INPUT)
        after = ConvNet(is_3d, lambda images: paste(lines, images=images)["images"])
    else:
        after = paste(lines_of(fix, shapes.CONVERT_MODEL), model=ConvNet(is_3d))["model"]
    for net in (before, after):
        if framework == "serving":
            serve(net.forward, batches(data=data)[0]["images"])
        elif (trainer := run_in(framework, Module(net) if framework == "lightning" else net, data)) and (
            framework == "transformers"
        ):
            trainer.save_model("saved")  # It refuses weights that aren't contiguous.
    assert (before.has_channels_last, after.has_channels_last) == (False, True)
    assert_same_weights(before, after)


def count_runs(net):
    """How often each layer's MLP has run, which is twice a step if the layer is checkpointed."""
    runs = [[] for _ in net.model.layers]
    for layer, own in zip(net.model.layers, runs, strict=True):
        layer.mlp.register_forward_pre_hook(lambda *_, own=own: own.append(1))
    return lambda: [len(own) // STEPS for own in runs]


@pytest.mark.parametrize(("share", "expected"), [(1, [1, 1]), (0.6, [2, 1]), (0.4, [2, 2])])
@pytest.mark.parametrize("framework", TRAINING)
def test_a_transformers_model_checkpoints_less(framework, share, expected):
    before, after = language_model(), language_model()
    for net in (before, after):
        net.gradient_checkpointing_enable()
    runs, (model, job) = count_runs(after), holding(after, framework, is_checkpointed=True)
    snippet = checkpointing.MODEL_OFF if share == 1 else checkpointing.SOME_LAYERS
    paste(lines_of(advice.checkpoint_less(job, share=share), snippet), model=model)
    run_in(framework, holding(before, framework)[0], texts())
    run_in(framework, model, texts())
    assert runs() == expected
    assert_same_weights(before, after)


@pytest.mark.parametrize("option", ["gradient_checkpointing", "activation_checkpointing"])
def test_the_transformers_trainer_checkpoints_less(option):
    model = TransformersModel("LlamaForCausalLM", is_checkpointed=True)
    job = Job(framework="transformers", transformers_model=model, checkpointing_option=option)
    runs = count_runs(net := language_model())
    lines = lines_of(advice.checkpoint_less(job, share=1), checkpointing.ARGUMENT_OFF)
    train(net, paste(lines, options=trainer_options())["args"], texts())
    assert runs() == [1, 1]

    runs = count_runs(net := language_model())
    args = transformers.TrainingArguments(**trainer_options(**{option: True}))
    trainer = transformers.Trainer(net, args, train_dataset=texts())
    paste(lines_of(advice.checkpoint_less(job, share=0.5), checkpointing.SOME_LAYERS_IN_TRAINER), trainer=trainer)
    trainer.train()
    assert runs() == [2, 1]


def test_a_model_of_ones_own_checkpoints_less():
    blocks, x, runs = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))), torch.ones(2), []
    plain = copy.deepcopy(blocks)
    plain(x).sum().backward()
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    lines = lines_of(advice.checkpoint_less(Job(), share=0.55), checkpointing.SOME_BLOCKS)
    paste(lines, self=SimpleNamespace(blocks=blocks), x=x)["x"].sum().backward()
    assert runs == [0, 1, 2, 3, 1, 0]
    torch.testing.assert_close(blocks[0].weight.grad, plain[0].weight.grad)

    runs.clear()
    lines = lines_of(advice.checkpoint_less(Job(), share=1), checkpointing.ALL_BLOCKS)
    paste(lines, block=blocks[0], x=x)["x"].sum().backward()
    assert runs == [0]
