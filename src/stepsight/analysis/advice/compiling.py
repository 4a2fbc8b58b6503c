"""Advice on two different things: fusing kernels, which moves fewer bytes, and CUDA graphs, which launch faster."""

from __future__ import annotations

from stepsight.analysis.advice.snippet import Snippet, reference_to, with_code
from stepsight.analysis.job import Job

IN_PLACE = Snippet("$model.compile($options)")
WRAPPED = Snippet("model = torch.compile(model$more)")
FUNCTION = Snippet("""
    # After your function that calls the model:
    $function = torch.compile($function$more)
""")
TRANSFORMERS = Snippet("args = TrainingArguments(..., torch_compile=True$more)")
STATIC_CACHE = Snippet('$model.generation_config.cache_implementation = "static"')
ONE_THREAD = Snippet("""
    gpu_thread = concurrent.futures.ThreadPoolExecutor(max_workers=1)

    # For each request, and for warming up. `predict` is your function that calls the model.
    output = gpu_thread.submit(predict, inputs).result()
""")

_GRAPHS = '"reduce-overhead"'


def fuse_kernels(job: Job) -> str:
    if job.is_compiled:
        return (
            "The job uses `torch.compile` already, but these kernels are outside it. Move their code, such as a loss, "
            "into what is compiled. `TORCH_LOGS=graph_breaks` shows what the compiler leaves out."
        )
    if job.only_infers and _can_use_static_cache(job):
        return _static_cache(job)
    prose = "Fuse these kernels with `torch.compile`."
    if job.framework != "transformers" and _way_to_compile(job) is not FUNCTION and not job.only_infers:
        prose += " A loss outside the model is fused only if you compile its function too."
    return _compile(job, prose, mode=None)


def launch_less(job: Job) -> str:
    if job.generator:
        return _generate_with_fewer_launches(job)
    batch = "Batch requests" if job.is_serving else "Raise the batch size"
    if job.uses_cuda_graphs:
        return (
            f"{batch}, so that each launch does more. The job uses CUDA graphs already: move the remaining work into "
            "them. `TORCH_LOGS=perf_hints` says why `torch.compile` left a part out."
        )
    if job.accumulates:  # A replay would overwrite the gradients that are being added up.
        prose = "Use larger batches and less gradient accumulation, which rules out the compiler's CUDA graphs."
        if job.is_compiled:
            return f"{prose} Then give `torch.compile` the mode `{_GRAPHS}`."
        return _compile(job, f"{prose} `torch.compile` helps too, by fusing kernels into fewer.", mode=None)
    if job.is_compiled:
        prose = "The kernels are fused already. Change the mode that you compile with, to replay them as CUDA graphs."
    else:
        prose = (
            "`torch.compile` fuses kernels into fewer. The mode below adds CUDA graphs, which replay many kernels in "
            "one launch."
        )
    prose += " Graphs need fixed shapes, and the next call overwrites their outputs, so `.clone()` what you keep."
    return _compile(job, f"{prose} Or {batch.lower()}.", mode=_GRAPHS)


def _generate_with_fewer_launches(job: Job) -> str:
    batch = "Batch prompts, padded on the left: a token takes as many launches for many as for one."
    if job.uses_cuda_graphs:
        return f"`generate` replays CUDA graphs already. {batch}"
    if _can_use_static_cache(job):
        return _static_cache(job, f" {batch}")
    return (
        f"{batch} To replay each token's kernels as one CUDA graph, `generate` needs a static cache: keys and values "
        f"in buffers of a fixed length. Then compile the step for one token with `mode={_GRAPHS}`."
    )


def _can_use_static_cache(job: Job) -> bool:
    model = job.transformers_model
    return job.generator == "transformers" and model is not None and model.has_static_cache


def _static_cache(job: Job, more: str = "") -> str:
    assert job.transformers_model is not None
    prose = (
        "Give `generate` a static cache. It then compiles the step for one token, which fuses kernels, and replays "
        f"that as a CUDA graph.{more} A new batch size or a longer cache compiles again, and rounding changes."
    )
    snippets = [STATIC_CACHE]
    if job.is_serving:
        prose += " Requests can't use the cache at once, so one thread runs them."
        snippets.append(ONE_THREAD)
    return with_code(prose, *snippets, model=reference_to(job.transformers_model.path))


def _way_to_compile(job: Job) -> Snippet:
    """Only some ways reach what the job calls. A whole LightningModule is never compiled: `self.log` can crash that."""
    if job.entry == "model":
        return IN_PLACE
    if job.entry == "parts" or job.generator or job.framework == "lightning":
        return FUNCTION
    return WRAPPED


def _compile(job: Job, prose: str, mode: str | None) -> str:
    if not job.is_compiled:
        prose += " Compiling takes a while at first, and changes rounding"
        prose += "." if job.only_infers else " and dropout's random numbers."
    if job.framework == "transformers":
        return with_code(prose, TRANSFORMERS, more=f", torch_compile_mode={mode}" if mode else "")
    snippets = [way := _way_to_compile(job)]
    function = "predict" if job.only_infers else "compute_loss"
    if job.framework == "lightning":
        if way is FUNCTION:
            prose += f" Move the step's work into a method `{function}`, and leave `self.log` outside it."
        else:
            prose += " `model` is your LightningModule."
    elif way is IN_PLACE and job.entry_class:
        prose += f" `model` is your `{job.entry_class}`."
    elif way is WRAPPED:
        prose += " Only `model(...)` is compiled, not a method such as `generate`."
        if job.framework is None:
            prose += " In Lightning, compile the network inside the LightningModule."
        if not job.only_infers:
            prose += " Save `model._orig_mod.state_dict()` to keep your checkpoints' keys."
    if mode and job.is_serving:
        prose += " Graphs belong to one thread, which must run every request."
        snippets.append(ONE_THREAD)
    options = f"mode={mode}" if mode else ""
    more = f", {options}" if mode else ""
    return with_code(
        prose, *snippets, model=reference_to(job.entry_path), function=function, options=options, more=more
    )
