"""Advice on copies between the CPU and the GPU. One that doesn't block needs a wait before its result is used."""

from __future__ import annotations

from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job
from stepsight.analysis.loader import loader_of

PIN_LOADER = Snippet("loader = DataLoader(..., pin_memory=True)")
SEND = Snippet('inputs = inputs.to("cuda", non_blocking=True)  # For each tensor of a batch.')
PIN_AND_SEND = Snippet('inputs = inputs.pin_memory().to("cuda", non_blocking=True)')
TRANSFORMERS = Snippet("""
    args = TrainingArguments(
        ..., dataloader_pin_memory=True, accelerator_config={"non_blocking": True}
    )
""")
SEND_ON_STREAM = Snippet("""
    copy_stream = functools.cache(torch.cuda.Stream)  # One for each GPU.

    def to_gpu(tensor, device="cuda"):
        with torch.cuda.stream(copy_stream(device)):
            tensor = tensor.to(device, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(copy_stream(device))
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor
""")
LIGHTNING_HOOK = Snippet("""
    def transfer_batch_to_device(self, batch, device, dataloader_idx):  # In the LightningModule.
        return lightning_utilities.apply_to_collection(batch, torch.Tensor, to_gpu, device)
""")
FETCH = Snippet("""
    on_cpu = result.to("cpu", non_blocking=True)  # Into pinned memory.
    copied = torch.cuda.current_stream().record_event()

    copied.synchronize()  # Later, but before anything reads on_cpu.
""")
FETCH_ON_STREAM = Snippet("""
    copy_stream = torch.cuda.Stream()  # Once.

    copy_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(copy_stream):
        on_cpu = result.to("cpu", non_blocking=True)
    result.record_stream(copy_stream)
    copied = copy_stream.record_event()

    copied.synchronize()  # Later, but before anything reads on_cpu or changes result.
""")

_FEWER_BYTES = "send fewer bytes, such as images in `uint8`, and convert them on the GPU."
NO_REUSE = " Don't write to a pinned tensor again while its copy may be running."


def pin_inputs(job: Job) -> str:
    if job.framework == "transformers":
        return with_code("Have the Trainer pin its batches, and copy them with `non_blocking`.", TRANSFORMERS)
    if loader_of(job).pin_memory:
        return (
            "The loader pins its batches already, so these tensors are made after it, or are in a class that it can't "
            "look into. Make them in the dataset or `collate_fn`, and give a batch's class a `pin_memory()` method."
        )
    if job.is_serving:
        prose = "Copy inputs from pinned memory with `non_blocking=True`. Pinning is itself a copy, so better still, "
        return with_code(prose + _FEWER_BYTES, PIN_AND_SEND)
    prose = "Pin the batches, with `DataLoader(pin_memory=True)` or `tensor.pin_memory()` ahead of time"
    if job.framework == "lightning":
        return with_code(f"{prose}. Lightning then copies them without blocking.", PIN_LOADER)
    return with_code(f"{prose}, and copy them without blocking.{NO_REUSE}", PIN_LOADER, SEND)


def overlap_inputs(job: Job) -> str:
    if job.framework == "transformers":
        return f"The Trainer copies on the stream that computes, so {_FEWER_BYTES} Do that first in `forward`."
    prose = (
        "Copy each pinned tensor with `to_gpu`, on a second stream, while earlier work still runs. That needs a CPU "
        "that runs ahead, with no `.item()` in between. Without `wait_stream` and `record_stream`, results are wrong. "
        f"Or {_FEWER_BYTES}"
    )
    if job.framework == "lightning":
        return with_code(prose, SEND_ON_STREAM, LIGHTNING_HOOK)
    return with_code(prose, SEND_ON_STREAM)


def fetch_results(job: Job) -> str:
    later = "once the next request's work is launched" if job.is_serving else "a step later"
    prose = (
        f"Reduce results on the GPU, and fetch less. Or start the copy with `non_blocking=True` and read it {later}. "
        "Until the wait, the copy holds wrong values."
    )
    return with_code(prose, FETCH)


def overlap_results() -> str:
    prose = (
        "Reduce results on the GPU first, or copy them on a second stream while the next work runs. Without "
        "`wait_stream`, `record_stream` and the last wait, results are wrong."
    )
    return with_code(prose, FETCH_ON_STREAM)
