"""What to change for each finding, written for the job's own framework."""

from __future__ import annotations

from collections.abc import Mapping

from stepsight.analysis.job import Job


def mixed_precision(job: Job, *, has_bf16: bool, uses_tf32: bool) -> str:
    autocast = f'`torch.autocast("cuda", torch.{"bfloat16" if has_bf16 else "float16"})`'
    if job.is_serving:
        fix = f"Run the model under {autocast}, or load its weights in that type."
    elif has_bf16:
        fix = f'Use mixed precision: `Trainer(precision="bf16-mixed")`, or run the forward pass under {autocast}.'
    else:
        fix = f'Use mixed precision: `Trainer(precision="16-mixed")`, or {autocast} with a `GradScaler`.'
    if has_bf16 and not uses_tf32:
        fix += ' To keep fp32 tensors, `torch.set_float32_matmul_precision("high")` allows TF32, which wins less.'
    return fix


def pad_sizes(job: Job, padded: Mapping[int, int], *, is_vocabulary: bool) -> str:
    """`padded` has each size that is misaligned, and what to pad it to. It is empty with no operators."""
    fix = "Pad vocabulary, hidden, channel and sequence sizes to multiples of 8, or better 64"
    if padded:
        fix += ": " + ", ".join(f"{size} to {to}" for size, to in padded.items())
    return fix + ". In transformers, give `pad_to_multiple_of=64` to `resize_token_embeddings` and to the collator."


def launch_less(job: Job) -> str:
    return 'Launch less: `torch.compile(model, mode="reduce-overhead")` fuses kernels into one CUDA graph. ' + (
        "Batching requests helps too." if job.is_serving else "A larger batch and `fused=True` in Adam help too."
    )


def fuse_kernels(job: Job) -> str:
    return "Compile the model: `model.compile()`."


def fuse_attention(job: Job, *, fell_back: bool) -> str:
    """`fell_back` says that SDPA is called already, and took its math path. The finding's message says why."""
    return "Call `F.scaled_dot_product_attention`."


def channels_last(job: Job, *, is_3d: bool) -> str:
    return "Convert the model with `model.to(memory_format=torch.channels_last)`."


def fuse_optimizer(job: Job, optimizer: str) -> str | None:
    """`optimizer` is "Adam", "AdamW", "SGD" or "Adagrad". None where the job can't safely use the fused one."""
    return f"Give `{optimizer}` the option `fused=True`."


def checkpoint_less(job: Job, *, share: float) -> str:
    """`share` is the part of the checkpointed layers, up to 1, whose activations there is room to keep."""
    return "Turn activation checkpointing off."
