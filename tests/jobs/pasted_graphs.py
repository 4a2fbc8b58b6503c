"""Pastes the advice on CUDA graphs into one small job, and prints how many it replayed. usage: CASE [DEVICE]"""

import copy
import sys
from unittest import mock

import pasting
import torch
from pasting import Module, Net, assert_same_weights, batches, language_model, lines_of, paste

from stepsight.analysis import advice
from stepsight.analysis.advice import compiling
from stepsight.analysis.job import Job, TransformersModel

case, device = sys.argv[1], (sys.argv[2:] or ["cuda"])[0]
CLOSE = {"rtol": 1e-2, "atol": 1e-3}


def loop():
    before, after = Net().to(device), Net().to(device)
    pasting.loop(before, device=device)
    paste(lines_of(advice.launch_less(Job(framework="loop", entry="model")), compiling.IN_PLACE), model=after)
    pasting.loop(after, device=device)
    assert_same_weights(before, after, **CLOSE)


def lightning():
    before, after = Module(Net()), Module(Net())
    pasting.fit(before, device=device)
    fix = advice.launch_less(Job(framework="lightning", entry="model", entry_path="net"))
    paste(lines_of(fix, compiling.IN_PLACE), model=after)
    pasting.fit(after, device=device)
    assert_same_weights(before, after, **CLOSE)


def transformers():
    before, after, options = Net(), Net(), pasting.trainer_options(device)
    pasting.train(before, pasting.transformers.TrainingArguments(**options))
    lines = lines_of(advice.launch_less(Job(framework="transformers")), compiling.TRANSFORMERS)
    pasting.train(after, paste(lines, options=options)["args"])
    assert_same_weights(before, after, **CLOSE)


def serving():
    model = Net().to(device)
    plain, fix = copy.deepcopy(model), advice.launch_less(Job(framework="serving", entry="model"))
    *once, request = lines_of(fix, compiling.IN_PLACE, compiling.ONE_THREAD)
    predict = torch.no_grad()(lambda batch: model(**batch)["loss"].clone())
    names = paste(once, model=model, predict=predict)
    for batch in batches(device):
        torch.testing.assert_close(respond(request, names, batch), plain(**batch)["loss"], **CLOSE)


def generate():
    model, prompt = language_model().to(device).eval(), torch.tensor([[5, 6, 7]], device=device)
    expected = model.generate(prompt, max_new_tokens=8)
    llama = TransformersModel("LlamaForCausalLM", has_static_cache=True)
    fix = advice.launch_less(Job(framework="serving", generator="transformers", transformers_model=llama))
    *once, request = lines_of(fix, compiling.STATIC_CACHE, compiling.ONE_THREAD)
    names = paste(once, model=model, predict=lambda inputs: model.generate(inputs, max_new_tokens=8))
    for _ in range(2):
        assert torch.equal(respond(request, names, prompt), expected)


def respond(lines, names, inputs):
    """Each request comes on a thread of its own."""
    shared = {name: names[name] for name in ("gpu_thread", "predict")}
    return pasting.serve(lambda: paste(lines, inputs=inputs, **shared)["output"])


graph = torch.cuda.CUDAGraph
with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
    globals()[case]()
print(replay.call_count)
