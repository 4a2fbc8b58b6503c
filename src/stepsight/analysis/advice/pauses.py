"""What to change about the collector, the allocator, the compiler and a GPU's clock."""

from __future__ import annotations

import re

from stepsight import markers
from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job

_RAISED_THRESHOLD = 50_000
FREEZE = Snippet("""
    import gc

    gc.collect()
    gc.freeze()
    gc.set_threshold($threshold)
""")
_END_OF_SET_UP = {
    "lightning": "just before `trainer.fit`",
    "transformers": "just before `trainer.train()`",
    "serving": "once the model is loaded",
}
_EXPANDABLE = (
    "start the job with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` in its environment, which lets torch "
    "resize the memory that it holds"
)
_SHAPE_GUARD = re.compile(r"(size|stride) mismatch|\.(size|stride)\(\)\[")
_NUMBER_GUARD = re.compile(r"^[\w.\[\]]+(\.item\(\))? == -?\d")


def stop_collecting(job: Job) -> str:
    rarely = {
        "lightning": "call it in `on_train_epoch_end`",
        "transformers": "call it in a callback's `on_epoch_end`",
        "serving": "call it while no request is waiting",
    }.get(job.framework or "", "call it once in a thousand steps")
    return (
        "Remove that `gc.collect()`. A tensor is freed as soon as nothing refers to it, and Python collects cycles by "
        f"itself. If memory grows without it, {rarely}."
    )


def collect_less(job: Job) -> str:
    if (markers.fact(job.recorded, "gc_threshold", int) or 0) >= _RAISED_THRESHOLD:
        return (
            "The collector's threshold is raised already. Make fewer lists, dicts and objects in a step, by keeping "
            "data in tensors or arrays. Or call `gc.disable()`, and `gc.collect()` between epochs or at idle times."
        )
    when = _END_OF_SET_UP.get(job.framework or "", "once the model and the data are loaded, before the loop")
    prose = (
        f"Run this {when}. Later collections then skip the objects that exist by now, and come less often. Results "
        "don't change, but tensors in reference cycles are freed later."
    )
    return with_code(prose, FREEZE, threshold=f"{_RAISED_THRESHOLD:_}")


def keep_cache(job: Job) -> str:
    fix = f"Take `torch.cuda.empty_cache()` out of the {'handler' if job.is_serving else 'step'}"
    if job.framework == "transformers":
        fix += ", and leave `torch_empty_cache_steps` unset in `TrainingArguments`"
    return f"{fix}. torch reuses its cache, and empties it before it runs out. If memory does run out, {_EXPANDABLE}."


def defragment(job: Job) -> str:
    smaller = {
        "lightning": "halve the batch and double `accumulate_grad_batches`",
        "transformers": "halve `per_device_train_batch_size` and double `gradient_accumulation_steps`",
    }.get(job.framework or "", "use a smaller batch")
    return f"First {_EXPANDABLE}. If that is set already, {smaller}."


def stop_growing(job: Job) -> str:
    largest_first = "warm up with the largest request" if job.is_serving else "run the largest batch first"
    return (
        f"If shapes vary, {largest_first}, or {_EXPANDABLE}. If they don't, look for a list that keeps tensors on the "
        "GPU, such as losses with no `.detach()`."
    )


def reuse_pinned_memory() -> str:
    return (
        "Allocate pinned memory once, with `torch.empty(..., pin_memory=True)` at the largest size, and copy into "
        "slices of it. Wait for a copy to end before its slice is filled again."
    )


def compile_once(job: Job, guard: str | None) -> str:
    """`guard` is the one that failed, where that is known."""
    if guard is None:
        return f"Run with `TORCH_LOGS=recompiles` to see the reason. It is most often a shape. {_fix_shapes(job)}"
    if _SHAPE_GUARD.search(guard):
        return _fix_shapes(job)
    if _NUMBER_GUARD.search(guard):
        return (
            "The compiled code holds that Python number as a constant. Keep it in a tensor, such as a buffer that is "
            "updated with `fill_`, or use it only outside the compiled function."
        )
    return (
        "Keep what the guard tests the same from call to call, or move the code that reads it into a function with "
        "`@torch.compiler.disable`. Call `torch.compile` once, outside the loop."
    )


def _fix_shapes(job: Job) -> str:
    pad = {
        "transformers": "give the collator `pad_to_multiple_of=64`, and set `dataloader_drop_last=True`",
        "serving": "pad requests to a few sizes, and warm up with each",
    }.get(job.framework or "", "pad batches to a few sizes, and give the `DataLoader` `drop_last=True`")
    return (
        "Let one graph serve all sizes: give `torch.compile` the option `dynamic=True`, in place of any "
        f"`dynamic=False`. Or {pad}. Padding changes results unless it is masked."
    )


def mend_graph() -> str:
    return (
        "Move `.item()`, `print` and logging out of the compiled function, and use `torch.where` in place of a branch "
        "on a tensor. `TORCH_LOGS=graph_breaks` lists each break, with torch's own hints."
    )


def free_clock(cause: str, default_limit_w: float | None) -> str:
    if cause == "power_limit":
        remedy = f"Ask its administrator to restore the default, with `nvidia-smi -i GPU -pl {default_limit_w:.0f}`"
    elif cause == "clock_limit":
        remedy = "Ask its administrator to reset the clocks, with `nvidia-smi -i GPU -rgc` or `-rac`"
    else:
        part = "cooling" if cause == "heat" else "power supply and cooling"
        remedy = f"Have its {part} checked: `nvidia-smi -q -d PERFORMANCE,TEMPERATURE` shows the fault"
    return f"The machine is the cause, not the job. {remedy}. Or move the job to another GPU."
