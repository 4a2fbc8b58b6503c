"""A window's capture says how much work a step holds, and what is in memory."""

import json
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs import tiny_transformers
from jobs.tiny import loader, model_class, trainer
from support import wait_for
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import BatchEncoding

from stepsight import Profiler, huggingface, markers, profiled
from stepsight.capture import device, gpu_memory
from stepsight.capture.model import batches, contents
from stepsight.capture.model.passes import ForwardPasses
from stepsight.lightning import StepsightCallback

CPU = torch.device("cpu")


def recorded():
    (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
    (mark,) = re.findall(f'{markers.to_label(markers.JOB)}[^"]*', file.read_text())
    return markers.window_facts(markers.from_label(mark)[0])


def facts():
    """Those on the work in a step, and the GPU's peak."""
    return {name: json.loads(value) for name, value in recorded().items() if name.endswith(("_per_step", "_tflops"))}


def language_model():
    return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))


@pytest.mark.parametrize("stage", ["fit", "predict"])
def test_lightning_gives_its_batches_but_not_those_of_a_validation_in_the_window(stage):
    running = trainer(
        pl, StepsightCallback(skip=1, count=3, peak_tflops=12.5), limit_val_batches=1, val_check_interval=2
    )
    validation = [torch.utils.data.DataLoader(torch.ones(9, 8), batch_size=9)] if stage == "fit" else []
    getattr(running, stage)(model_class(pl)(), loader(6), *validation)
    assert facts() == {"samples_per_step": 4, "peak_tflops": 12.5}
    assert recorded()["framework"] == "lightning"


def test_with_no_gpu_a_lightning_jobs_window_names_its_layers_and_gives_its_samples_a_second():
    callback, model = StepsightCallback(skip=4, count=2), model_class(pl)()
    trainer(pl, callback).fit(model, loader(8))
    (summary,) = callback.summaries
    named = [(name, type(module).__name__) for name, module in model.named_modules()]
    assert [(layer.name, layer.type) for layer in summary.modules] == named
    assert all(layer.forward_ms > 0 and layer.backward_ms > 0 for layer in summary.modules)
    assert summary.throughput.samples_per_s == pytest.approx(4 * 1000 / summary.steps.baseline_ms, rel=0.01)
    assert summary.throughput.tokens_per_s is None


@pytest.mark.parametrize(("batch_size", "samples"), [(None, 6), (10, 30)])
def test_a_transformers_step_holds_all_its_micro_batches(batch_size, samples):
    callback = huggingface.StepsightCallback(skip=1, count=2, batch_size=batch_size)
    tiny_transformers.trainer(callback, max_steps=4, gradient_accumulation_steps=3).train()
    assert facts() == {"samples_per_step": samples}
    assert recorded()["framework"] == "transformers"


def test_a_loops_batch_encodings_need_no_detail():
    encoded = [BatchEncoding({"input_ids": torch.ones(2, length, dtype=torch.long)}) for length in (1, 10, 20)]
    with Profiler(skip=1, count=2) as profiler:
        list(profiler.steps(encoded))
    assert facts() == {"samples_per_step": 2, "tokens_per_step": 30}
    assert recorded()["framework"] == "loop"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loops_tensors_that_feed_an_embedding(compiled):
    model = torch.compile(language_model(), backend="eager") if compiled else language_model()
    with Profiler(skip=1, count=2) as profiler:
        for text in profiler.steps(torch.ones(4, 3, 9, dtype=torch.long)):
            model(text[:, :-1])
    assert facts() == {"samples_per_step": 3, "tokens_per_step": 24}


@pytest.mark.parametrize(
    ("accumulates", "expected"), [(True, {"samples_per_step": 9, "tokens_per_step": 45}), (False, {})]
)
def test_with_no_batch_in_sight_the_models_inputs_count_if_each_has_its_backward_pass(accumulates, expected):
    model = language_model()
    with Profiler(skip=1, count=2) as profiler:
        for _ in range(4):
            with profiler.step():
                model.zero_grad()
                for _ in range(3):
                    loss = model(torch.ones(3, 5, dtype=torch.long)).sum()
                    if accumulates:
                        loss.backward()
    assert facts() == expected


def test_a_window_that_ends_in_a_pause_has_the_mark():
    with Profiler(skip=1, count=5) as profiler:
        list(profiler.steps(torch.ones(3, 7, 2)))
    assert facts() == {"samples_per_step": 7}


@pytest.mark.provokes("ZeroDivisionError")
def test_a_failure_costs_only_its_facts(monkeypatch, capsys):
    monkeypatch.setattr(batches, "_parts", lambda thing: 1 / 0)
    model = nn.Linear(2, 2)
    with Profiler(skip=1, count=2, peak_tflops=3) as profiler:
        for (batch,) in profiler.steps([[torch.ones(7, 2)]] * 4):
            model(batch)
    assert (facts(), profiler.summaries[0].steps.count) == ({"peak_tflops": 3}, 2)
    assert "warning" not in capsys.readouterr().err


def test_a_server_passes_on_the_gpus_peak():
    handler = profiled(skip=0, count=1, peak_tflops=3, trackers=[])(lambda: None)
    wait_for(lambda: handler() or handler.summaries)
    handler.close()
    assert facts() == {"peak_tflops": 3}
    assert recorded()["framework"] == "serving"


def test_parameters_gradients_and_optimizer_state_count_shared_storage_once():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False), nn.Linear(10, 2).requires_grad_(False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3, dtype=torch.long)).sum().backward()
    optimizer.step()
    assert optimizer in contents.find_optimizers()
    assert contents.parameter_bytes([model], [], CPU) == contents.parameter_bytes([], [optimizer], CPU) == 4 * 62
    assert contents.parameter_bytes([model], [optimizer], torch.device("cuda", 0)) == 0
    assert contents.optimizer_bytes([optimizer, optimizer], CPU) == 4 * (2 * 40 + 1)
    assert contents.gradient_bytes([model], [], CPU, trains=False) == 4 * 40
    optimizer.zero_grad()
    assert [contents.gradient_bytes([model], [optimizer], CPU, trains=each) for each in (True, False)] == [4 * 40, 0]


def test_a_sharded_model_counts_this_ranks_part():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        model = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (4,)))
        assert contents.parameter_bytes([model], [], CPU) == 4 * 72 // 4
        assert contents.gradient_bytes([], [torch.optim.SGD(model.parameters())], CPU, trains=True) == 4 * 72 // 4
    finally:
        torch.distributed.destroy_process_group()


def test_activations_are_those_of_the_first_forward_pass():
    model, allocated = nn.Linear(2, 2), [1000]
    passes = ForwardPasses(lambda: sum(allocated))
    for _ in range(2):
        for module, kept in ((model, 300), (nn.MSELoss(), 20)):
            passes.begin_call(module)
            allocated.append(kept)
            passes.end_call()
        model(torch.ones(2)).sum().backward()
    assert (passes.activation_bytes, passes.backward_passes) == (320, 1)


@pytest.mark.parametrize(("fraction", "headroom"), [(1.0, 45), (0.5, 25), (0.2, 0)])
def test_headroom_leaves_out_other_processes_and_respects_the_jobs_limit(monkeypatch, fraction, headroom):
    def statistics(gpu):
        sizes = {"all": {"allocated": 0, "peak": 25 * gpu, "current": 30 * gpu}}
        return dict.fromkeys(("allocation", "allocated_bytes", "reserved_bytes"), sizes) | {"num_alloc_retries": 2}

    monkeypatch.setattr(device, "in_use", lambda: [0, 1])
    monkeypatch.setattr(device, "cuda", lambda: torch.cuda)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", statistics)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (40, 100))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda gpu: fraction)
    expected = {"peak_bytes": 25, "reserved_bytes": 30, "capacity_bytes": 100, "retries": 2}
    assert gpu_memory.memory_facts() == expected | {"headroom_bytes": headroom}
