"""The lines to paste that need CUDA: streams, pinned memory, CUDA graphs and fp16."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from pasting import (
    Module,
    Net,
    assert_same_weights,
    batches,
    fit,
    lightning_options,
    lines_of,
    paste,
    samples,
    serve,
    sgd,
    train,
    trainer_options,
    with_hook,
)
from support import JOBS, PYTHON, run
from torch.utils.data import DataLoader

from stepsight.analysis import advice
from stepsight.analysis.advice import copies, optimizer, precision
from stepsight.analysis.job import Job

FP16 = partial(advice.mixed_precision, has_bf16=False, uses_tf32=False)
SIZE = 2**24  # A copy of so many floats takes long enough for a missing wait to show.


def keep_busy():
    """Queue some tens of milliseconds of work, so that the CPU runs ahead."""
    torch.cuda._sleep(50_000_000)


def test_cuda_graphs_are_replayed_and_give_the_same_results():
    cases = ["loop", "lightning", "transformers", "serving", "generate"]
    env = {
        "PYTHONPATH": os.pathsep.join([str(JOBS.parent), os.environ["PYTHONPATH"]]),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        jobs = {case: pool.submit(run, PYTHON, JOBS / "pasted_graphs.py", case, env=env) for case in cases}
    replays = {case: job.exception() or int(job.result().stdout.split()[-1]) for case, job in jobs.items()}
    print("replays:", *(f"{case}: {count}" for case, count in replays.items()), sep="\n")
    assert all(isinstance(count, int) and count > 0 for count in replays.values())


@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_in_fp16_scales_its_gradients(fused):
    once, step = lines_of(FP16(Job(framework="loop")), precision.TRAIN_WITH_SCALER)
    before, after, scaler = Net().cuda(), Net().cuda(), paste(once)["scaler"]
    updates = [sgd(before), torch.optim.SGD(after.parameters(), lr=0.05, momentum=0.9, fused=fused)]
    for batch in batches("cuda"):
        for each in updates:
            each.zero_grad()
        (before(**batch)["loss"] / 100).backward()  # So small that the scaler skips no step.
        updates[0].step()
        loss = lambda batch: after(**batch)["loss"] / 100  # noqa: E731
        paste(step, scaler=scaler, optimizer=updates[1], batch=batch, compute_loss=loss)
    assert after.computed_in == torch.float16
    assert_same_weights(before, after, rtol=0, atol=1e-4)


def test_the_trainers_run_in_fp16():
    lines, net = lines_of(FP16(Job(framework="lightning")), precision.LIGHTNING), Net()
    trainer = paste(lines, options=lightning_options("cuda"), Trainer=pl.Trainer)["trainer"]
    trainer.fit(Module(net), DataLoader(samples(), 4))
    assert (net.computed_in, trainer.scaler.is_enabled()) == (torch.float16, True)
    lines, net = lines_of(FP16(Job(framework="transformers")), precision.TRANSFORMERS), Net()
    trainer = train(net, paste(lines, options=trainer_options("cuda"))["args"])
    assert (net.computed_in, trainer.accelerator.scaler.is_enabled()) == (torch.float16, True)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_lightning_clips_for_a_fused_optimizer_in_bf16(kind):
    fix = advice.fuse_optimizer(Job(framework="lightning", precision="bf16-mixed", clipping="norm"), kind)
    made, hook = lines_of(fix, optimizer.FUSED, optimizer.CLIPPING_HOOK)
    before = Module(Net(), lambda model: getattr(torch.optim, kind)(model.parameters(), lr=0.01))
    after = Module(Net(), lambda model: paste(made, [model.parameters()], {"lr": 0.01})["optimizer"])
    options = {"device": "cuda", "precision": "bf16-mixed", "gradient_clip_val": 0.1}
    fit(before, **options)
    trainer = fit(with_hook(after, paste(hook)["configure_gradient_clipping"]), **options)
    assert trainer.optimizers[0].defaults["fused"]
    assert_same_weights(before, after, rtol=0, atol=1e-3)


def test_batches_are_pinned_and_sent_without_waiting():
    loader, send = lines_of(advice.pin_inputs(Job(framework="loop")), copies.PIN_LOADER, copies.SEND)
    assert lines_of(advice.send_without_waiting(Job(framework="loop")), copies.SEND) == [send]
    pinned = next(iter(paste(loader, [samples()], {"batch_size": 4})["loader"]))["x"]
    paste(send, inputs=pinned)  # The first allocation may wait.
    keep_busy()
    sent = paste(send, inputs=pinned)["inputs"]
    assert not torch.cuda.current_stream().query()
    assert pinned.is_pinned()
    assert torch.equal(sent.cpu(), pinned)


def test_a_handler_pins_its_inputs():
    lines, inputs = lines_of(advice.pin_inputs(Job(framework="serving")), copies.PIN_AND_SEND), torch.rand(SIZE)
    assert torch.equal(serve(lambda: paste(lines, inputs=inputs)["inputs"]).cpu(), inputs)


def test_the_trainers_get_pinned_batches():
    pinned = []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        pinned.append(batch["x"].is_pinned())
        return batch

    lines = lines_of(advice.pin_inputs(Job(framework="lightning")), copies.PIN_LOADER)
    loader = paste(lines, [samples()], {"batch_size": 4})["loader"]
    pl.Trainer(**lightning_options("cuda")).fit(with_hook(Module(Net()), on_before_batch_transfer), loader)
    assert set(pinned) == {True}

    lines = lines_of(advice.pin_inputs(Job(framework="transformers")), copies.TRANSFORMERS)
    trainer = train(Net(), paste(lines, options=trainer_options("cuda"))["args"])
    assert (trainer.accelerator.non_blocking, trainer.get_train_dataloader().pin_memory) == (True, True)


@pytest.mark.parametrize("framework", ["loop", "serving"])
def test_inputs_copied_on_a_second_stream_are_whole_and_not_overwritten(framework):
    to_gpu = paste(lines_of(advice.overlap_inputs(Job(framework=framework)), copies.SEND_ON_STREAM))["to_gpu"]
    inputs = [torch.full((SIZE,), float(number)).pin_memory() for number in range(6)]

    def step(tensor, is_late):
        tensor = to_gpu(tensor)
        if is_late:
            keep_busy()
        return torch.stack(tensor.aminmax())

    call = partial(serve, step) if framework == "serving" else step
    for is_late in (False, True):  # The first would read too early, and the second after the memory was reused.
        assert torch.stack([call(each, is_late) for each in inputs]).tolist() == [[n, n] for n in range(6)]


def test_lightning_copies_batches_on_a_second_stream():
    lines = lines_of(advice.overlap_inputs(Job(framework="lightning")), copies.SEND_ON_STREAM, copies.LIGHTNING_HOOK)
    before, after, names = Module(Net()), Module(Net()), paste(lines)
    fit(before, device="cuda")
    loader = DataLoader(samples(), 4, pin_memory=True)
    pl.Trainer(**lightning_options("cuda")).fit(with_hook(after, names["transfer_batch_to_device"]), loader)
    assert names["copy_stream"].cache_info().currsize == 1
    assert_same_weights(before, after)


@pytest.mark.parametrize("on_stream", [False, True])
def test_a_result_is_fetched_without_waiting_and_is_right_after_the_wait(on_stream):
    if on_stream:
        once, start, wait = lines_of(advice.overlap_results(), copies.FETCH_ON_STREAM)
    else:
        once, start, wait = "", *lines_of(advice.fetch_results(Job()), copies.FETCH)
    stream, result = paste(once).get("copy_stream"), torch.zeros(SIZE, device="cuda")
    for number in range(1, 5):
        keep_busy()
        names = paste(start, result=result.fill_(number), copy_stream=stream)
        was_done = names["copied"].query()
        paste(wait, copied=names["copied"])
        assert names["on_cpu"].is_pinned()
        assert names["on_cpu"].eq(number).all()
    assert not was_done  # By now its buffers are cached, so nothing else waits.
