"""Advice on running in 16 bits."""

from __future__ import annotations

from stepsight.analysis.advice.optimizer import CLIPPING_HOOK, OWN_CLIPPING
from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job

LIGHTNING = Snippet('trainer = Trainer(..., precision="$precision")')
TRANSFORMERS = Snippet("args = TrainingArguments(..., $option=True)")
LOAD = Snippet("model = $kind.from_pretrained(..., $option=torch.$dtype)")
INFER = Snippet("""
    with torch.autocast("cuda", dtype=torch.$dtype):
        output = model(inputs)
""")
TRAIN = Snippet("""
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = compute_loss(batch)  # Your forward pass and loss.
    loss.backward()
""")
TRAIN_WITH_SCALER = Snippet("""
    scaler = torch.amp.GradScaler("cuda")  # Once, before the loop.

    with torch.autocast("cuda", dtype=torch.float16):
        loss = compute_loss(batch)  # Your forward pass and loss.
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)  # Once for each update. Clip gradients only after this.
    scaler.step(optimizer)
    scaler.update()
""")

_TF32 = (
    ' To stay in fp32, `torch.set_float32_matmul_precision("high")` allows TF32, which is more precise but gains less.'
)


def mixed_precision(job: Job, *, has_bf16: bool, uses_tf32: bool) -> str:
    """`has_bf16` is about the GPU. Without it the advice is for fp16, whose gradients need scaling."""
    name, dtype = ("bf16", "bfloat16") if has_bf16 else ("fp16", "float16")
    ending = f" This changes numerics: products are rounded to {name}, so compare the "
    ending += "outputs." if job.only_infers else "loss curves."
    if has_bf16 and not uses_tf32:
        ending += _TF32
    if job.precision is not None and "16" in job.precision:
        return (
            f"The job already runs in `{job.precision}`, but not this part of it. Look for `.float()`, "
            "`autocast(enabled=False)` or work outside the forward pass, and use 16 bits where that is safe." + ending
        )
    if job.framework == "lightning":
        return _for_lightning(job, has_bf16, ending)
    if job.framework == "transformers":
        return with_code(f"Turn on mixed precision with `{name}=True`.{ending}", TRANSFORMERS, option=name)
    if job.only_infers and job.generator == "transformers" and job.transformers_model:
        prose = f"Load the weights in `{dtype}`, which also halves the bytes that each token reads.{ending}"
        option = "torch_dtype" if job.has_transformers_before("4.56") else "dtype"
        return with_code(prose, LOAD, kind=job.transformers_model.kind, option=option, dtype=dtype)
    if job.only_infers:
        prose = f"Run the model under `torch.autocast`, and call `.float()` on a result before `.numpy()`.{ending}"
        return with_code(prose, INFER, dtype=dtype)
    prose = "Run the forward pass and the loss under `torch.autocast`"
    if not has_bf16:
        prose += ", with a `GradScaler`, or small gradients become zero"
    if job.framework is None:
        prose += f' (in Lightning `precision="{_lightnings_name(has_bf16)}"`, in transformers `{name}=True`)'
    return with_code(f"{prose}.{ending}", TRAIN if has_bf16 else TRAIN_WITH_SCALER)


def _for_lightning(job: Job, has_bf16: bool, ending: str) -> str:
    prose, snippets = "Turn on mixed precision with the Trainer's `precision`.", [LIGHTNING]
    if job.clipping and job.optimizer_is_fused:
        if not has_bf16:
            prose += " Remove `fused=True` from the optimizer too: Lightning can't clip its fp16 gradients."
        elif job.clipping == "own":
            prose += OWN_CLIPPING
        else:
            prose += " Lightning then refuses to clip gradients for your fused optimizer, so the hook does that."
            snippets.append(CLIPPING_HOOK)
    return with_code(prose + ending, *snippets, precision=_lightnings_name(has_bf16), clipping=job.clipping)


def _lightnings_name(has_bf16: bool) -> str:
    return "bf16-mixed" if has_bf16 else "16-mixed"
