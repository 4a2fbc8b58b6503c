"""The detail has a range for each layer, under the user's own names, and the model stays as it was."""

import copy
import json
import os
import pickle
import sys
import threading
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs import tiny_transformers
from jobs.tiny import loader, model_class, trainer
from support import JOBS, PYTHON, run, script, wait_for, windows
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from stepsight import Profiler, huggingface, markers
from stepsight.capture.model import calls
from stepsight.lightning import StepsightCallback
from stepsight.session.window import Window

DETAIL = 3


def recorded(prefix):
    (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
    events = [e for e in json.loads(file.read_text())["traceEvents"] if e.get("cat") == "user_annotation"]
    names = [markers.from_label(event["name"])[0] for event in sorted(events, key=lambda event: event["ts"])]
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def layers():
    return recorded(markers.LAYER)


def modules():
    return [tuple(text.split(" ", 1)) for text in recorded(f"{markers.MODULE} ")]


def profile(step):
    with Profiler(skip=1, count=2) as profiler:
        for number in profiler.steps(range(DETAIL + 2)):
            step(number)


@pytest.fixture(autouse=True)
def nothing_stays():
    yield
    assert vars(nn.Module)["_compiled_call_impl"] is None
    assert not any(isinstance(finder, calls.ModuleCalls) for finder in sys.meta_path)
    assert "stepsight" not in str(torch._dynamo.eval_frame._maybe_set_eval_frame.__module__)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = nn.ReLU()(block(x))
        return self.head(x)


NET_LAYERS = ["", "blocks.0", "blocks.0.0", "blocks.1", "blocks.1.0", "head"]


def test_a_plain_loops_model_and_its_loss():
    model, loss = Net(), nn.MSELoss()
    profile(lambda _: loss(model(torch.ones(2, 4)), torch.ones(2, 1)).backward())
    assert layers() == [*NET_LAYERS, "MSELoss"]
    used = [(type(module).__name__, name) for name, module in model.named_modules() if name != "unused"]
    assert modules() == [*used, ("MSELoss", "MSELoss")]


def test_several_models_are_named_after_their_classes():
    first, second, third = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1)
    profile(lambda _: third(second(first(torch.ones(4)))))
    assert layers() == ["Sequential", "Sequential.0", "Sequential_2", "Sequential_2.0", "Linear"]


def test_a_model_whose_parts_the_loop_calls_keeps_its_names():
    model = Net()
    profile(lambda _: model.forward(torch.ones(4)))
    assert [name for name in layers() if name != "ReLU"] == NET_LAYERS[1:]
    assert modules()[0] == ("Net", "")


def test_layers_stop_when_the_budget_is_spent():
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    with Profiler(skip=1, count=2, max_memory_gb=0.05) as profiler:
        for number in profiler.steps(range(DETAIL + 1)):
            model(x := torch.ones(4))
            if number == DETAIL:
                wait_for(lambda: [model[1](x) for _ in range(500)] and Window.active.backend.full)
                model(x)
    assert (layers().count(""), modules()[0]) == (1, ("Sequential", ""))


def test_lightning_names_a_module_whose_forward_is_never_called():
    trainer(pl, StepsightCallback(skip=1, count=2)).fit(model_class(pl)(), loader(5))
    assert layers() == ["net", "net.0", "net.1", "net.2"]
    assert modules()[:2] == [("Tiny", ""), ("Sequential", "net")]


def test_a_compiled_lightning_module_is_one_layer_and_compiles_no_more():
    graphs = []
    for callbacks in ([], [StepsightCallback(skip=2, count=2)]):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()

        class Model(model_class(pl)):
            def training_step(self, batch):
                return self.net(batch).sum()

        trainer(pl, *callbacks).fit(torch.compile(Model(), backend="aot_eager"), loader(7))
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs == [1, 1]
    assert (layers(), modules()) == ([""], [("Model", "")])


def test_the_transformers_trainer_with_two_micro_batches():
    callback = huggingface.StepsightCallback(skip=1, count=2)
    tiny_transformers.trainer(callback, max_steps=4, gradient_accumulation_steps=2).train()
    assert layers() == ["", "layer", "layer.0", "layer.1", "layer.2"] * 2


def test_wrappers_add_nothing_to_names_and_checkpointed_layers_run_twice():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = Net()
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        profile(lambda _: parallel(torch.ones(2, 4)).sum().backward())
    finally:
        torch.distributed.destroy_process_group()
    assert layers() == [*NET_LAYERS, "blocks.1", "blocks.1.0"]
    assert {("Net", ""), ("Sequential", "blocks.1")} < set(modules())


def test_selective_checkpointing_sees_no_operator_of_stepsights():
    model, seen = Net(), set()

    def save_all(context, operator, *args, **kwargs):
        seen.add(operator.namespace)
        return torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE

    def step(_):
        contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts(save_all)
        checkpoint(model, torch.ones(2, 4), use_reentrant=False, context_fn=lambda: contexts).sum().backward()

    profile(step)
    assert (seen, layers()[:6]) == ({"aten"}, NET_LAYERS)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_copies_hooks_torchscript_and_the_fast_path_are_as_without_a_window():
    model = nn.Sequential(
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), torch.jit.script(nn.Linear(4, 4))
    ).eval()
    order, seen = [], []
    model.register_forward_pre_hook(lambda *_: order.append("before"))
    model.register_forward_hook(lambda *_: order.append("after"))

    @torch.no_grad()
    def step(_):
        output = model(x := torch.ones(1, 3, 4))
        traced = torch.jit.trace(copy.deepcopy(model[0].linear1), x, check_trace=False)
        kinds = [node.kind() for node in traced.graph.nodes()]
        seen.append((output.tolist(), len(pickle.dumps(model[0].dropout)), kinds))

    profile(step)
    assert seen == seen[:1] * 5
    assert order == ["before", "after"] * 5
    assert layers() == ["", "0", "1"]  # The fast path calls none of the encoder's parts.
    assert ("Linear", "1") in modules()


def test_an_exception_in_a_layer_closes_its_ranges():
    model = Net()

    def step(_):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 5))
        model(torch.ones(2, 4))

    profile(step)
    assert layers() == [*NET_LAYERS[:3], *NET_LAYERS]


def test_other_threads_and_forked_children_are_left_alone():
    model, transform = Net(), nn.Linear(4, 4)

    def step(number):
        loading = threading.Thread(target=transform, args=(torch.ones(4),))
        loading.start()
        loading.join()
        model(torch.ones(4))
        if number == DETAIL:
            if not (child := os.fork()):
                os._exit(vars(nn.Module)["_compiled_call_impl"] is not None)
            assert os.waitpid(child, 0)[1] == 0

    profile(step)
    assert layers() == NET_LAYERS


@pytest.mark.provokes("StepsightError")
def test_no_way_of_compiling_is_changed_by_a_window():
    results = json.loads(run(PYTHON, JOBS / "compiled_layers.py").stdout)
    expected = {"blocks": ["", "blocks.0", "blocks.1", "head"], "function": [], "function_with_graph_breaks": []}
    assert len(results) == 12
    for name, result in results.items():
        assert result["plain"]["stats"]["unique_graphs"] > 0
        assert (result["profiled"], result["warnings"]) == (result["plain"], []), name
        assert result["layers"] == expected.get(name.partition("-")[0], [""]), name


def test_a_job_that_first_loads_the_compiler_in_the_detail():
    job = """
        import sys, torch, stepsight
        run = model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        model[0].register_forward_hook(lambda module, args, output: output * 2)
        with stepsight.Profiler(skip=1, count=2, max_memory_gb=None) as profiler:
            for step in profiler.steps(range(6)):
                if step == 3:
                    model(torch.ones(4))
                    assert "torch._dynamo" not in sys.modules
                    run = torch.compile(model, backend="eager", fullgraph=True)
                run(torch.ones(4))
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    assert run(PYTHON, script(job)).stdout.splitlines()[-1] == "1"
    assert layers() == ["", "0"]


def test_on_an_untested_torch_a_compiled_job_gets_no_layers(monkeypatch):
    monkeypatch.setattr(calls, "TESTED_COMPILERS", ())
    torch.compiler.reset()
    model = torch.compile(Net().head, backend="eager")
    profile(lambda _: model(torch.ones(4)))
    assert layers() == []
    assert "Layers were not recorded: the job uses torch.compile" in str(windows()[0]["notes"])
