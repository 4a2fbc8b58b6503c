"""Findings about copies and communication that no kernel hides."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.bulk import bulk_copies, in_one_burst
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.kernel_names import is_communication
from stepsight.analysis.units import duration, ms
from stepsight.readers.tables import Capture
from stepsight.summary.figures import Evidence

_ACCUMULATE = {"lightning": "`accumulate_grad_batches`", "transformers": "`gradient_accumulation_steps`"}
_ONCE = " They come in one burst, as a model's weights do, so this is likely a cost of start-up and not of every step."
_RECORD_LATER = (
    "Record several steps after the model is loaded, and keep its weights on the GPU. If start-up is what matters, "
    "store them in `bfloat16` and load them straight to the GPU: `safetensors.torch.load_file(path, device=...)`."
)


def pageable_copy(facts: Facts) -> Claim | None:
    counted, losses = facts.counted, facts.losses
    if counted is None or losses is None or (copies := _bulk(counted, pageable=True)).empty:
        return None
    message, evidence = _describe(facts, copies, "the GPU through pageable memory")
    message += " Such a copy is slow, and blocks the CPU until it is done."
    title = "Copies use pageable memory"
    if _uploaded_once(facts, counted, copies):
        title, message, fix = "A one-time upload uses pageable memory", message + _ONCE, _RECORD_LATER
        fix += " If this is input after all, pin it with `tensor.pin_memory()`, and copy with `non_blocking=True`."
    elif _mostly_to_gpu(copies):
        fix = advice.pin_inputs(facts.job)
    else:
        fix = advice.fetch_results(facts.job)
    return Claim(title=title, lost_ms=losses.pageable_ms, message=message, fix=fix, evidence=evidence)


def exposed_copy(facts: Facts) -> Claim | None:
    counted, losses = facts.counted, facts.losses
    if counted is None or losses is None or (copies := _bulk(counted, pageable=False)).empty:
        return None
    message, evidence = _describe(facts, copies, "the GPU")
    message += f" No kernel runs during {losses.exposed_copy_pct:.0f}% of that time."
    title = "Copies don't overlap with compute"
    if _uploaded_once(facts, counted, copies):
        title, message, fix = "The GPU waits for a one-time upload", message + _ONCE, _RECORD_LATER
    elif _mostly_to_gpu(copies):
        fix = advice.overlap_inputs(facts.job)
    else:
        fix = advice.overlap_results()
    return Claim(
        title=title, lost_ms=losses.exposed_copy_ms, message=message, fix=fix, evidence=evidence, gpu_only=True
    )


def exposed_communication(facts: Facts) -> Claim | None:
    rows = [row for row in facts.summary.kernel_rows if is_communication(row.name)]
    if not rows or facts.losses is None or (breakdown := facts.summary.breakdown) is None:
        return None
    message = (
        f"For {facts.time(breakdown.communication_ms)} the GPU only communicates or waits for other ranks. "
        f"The longest of these kernels is {code(rows[0].short_name)}."
    )
    if facts.serving:
        fix = "Use fewer GPUs for one model where it fits, keep them on one NVLink node, or batch more requests."
    elif "ccl" not in rows[0].name:
        fix = (
            "Such kernels serve tensor or expert parallelism. Split the model over fewer GPUs where it fits, keep them "
            "on one NVLink node, or overlap one micro-batch's exchange with another's compute."
        )
    elif any(word in rows[0].name for word in ("AllGather", "ReduceScatter")):
        fix = (
            "In FSDP, wrap each block by itself and prefetch (`forward_prefetch=True`), communicate in bf16 "
            "(`MixedPrecision`, which changes numerics), and shard within a node only (`HYBRID_SHARD`). A larger "
            "batch overlaps more of it with compute."
        )
    elif "SendRecv" in rows[0].name:
        fix = "Start the exchange early with `async_op=True` and wait only where it is needed, or send it in bf16."
    else:
        fix = (
            f"Reduce less often, with {_ACCUMULATE.get(facts.job.framework or '', '`no_sync()`')}, which makes the "
            "update's batch larger; halve the bytes with DDP's `bf16_compress_hook`, which rounds the gradients; or "
            "raise the batch size, so that more of it overlaps with the backward pass."
        )
    evidence: Evidence = {"exposed_ms": breakdown.communication_ms, "kernel": rows[0].short_name}
    title = "Communication doesn't overlap with compute"
    return Claim(title=title, lost_ms=facts.losses.communication_ms, message=message, fix=fix, evidence=evidence)


def _bulk(counted: Capture, pageable: bool) -> pd.DataFrame:
    copies = bulk_copies(counted.copies)
    return copies[(copies["pageable"] == 1) == pageable]


def _mostly_to_gpu(copies: pd.DataFrame) -> bool:
    return 2 * duration(copies[copies["direction"] == "h2d"]) >= duration(copies)


def _uploaded_once(facts: Facts, counted: Capture, copies: pd.DataFrame) -> bool:
    """A single step's batch comes in one burst too, as do the copies of steps that compute nothing."""
    steps, gpu = facts.summary.steps.count, facts.summary.gpu
    if steps == 1 or (steps and not (gpu.kernel_ms or gpu.graph_ms)):
        return False
    return _mostly_to_gpu(copies) and in_one_burst(copies[copies["direction"] == "h2d"], counted)


def _describe(facts: Facts, copies: pd.DataFrame, route: str) -> tuple[str, Evidence]:
    time = duration(copies)
    way = f"to {route}" if _mostly_to_gpu(copies) else f"from {route}"
    evidence: Evidence = {"copy_ms": ms(time)}
    taken = facts.time(ms(time))
    if (gpus := copies["device"].nunique()) > 1:
        taken += f", summed over {gpus} GPUs"
    if (copies["bytes"] < 0).any() or not time:
        return f"Copies {way} take {taken}.", evidence
    size = int(copies["bytes"].sum())
    evidence |= {"bytes": size, "gb_per_s": size / time}
    return f"{facts.size(size)} go {way} at {size / time:.1f} GB/s, which takes {taken}.", evidence


RULES = [
    Rule("pageable-copy", pageable_copy, cause="copies"),
    Rule("exposed-copy", exposed_copy, cause="copies"),
    Rule("exposed-communication", exposed_communication, cause="communication"),
]
