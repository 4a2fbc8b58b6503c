"""The ways in which two runs are not like for like."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

from stepsight.analysis.compare.run import Run
from stepsight.summary.figures import Serving
from stepsight.summary.formats import as_number

_UNLIKE_LOAD = 1.25
_UNLIKE_BATCH = 0.02
_HOLDS = {"step": "steps", "call": "a server's calls", "capture": "no steps", "launch": "no steps"}


def cautions_of(before: Run, after: Run) -> Iterator[str]:
    old, new = before.summary, after.summary
    yield from _kinds(before, after)
    if before.has_gpu != after.has_gpu:
        yield f"Only {'before' if before.has_gpu else 'after'} has GPU activity, so kernels are not compared."
    elif _other_gpus(old.gpu.devices, new.gpu.devices):
        yield f"The GPUs differ: {_gpus(old.gpu.devices)} before, and {_gpus(new.gpu.devices)} after."
    if before.has_gpu and after.has_gpu and bool(old.gpu.graph_ms) != bool(new.gpu.graph_ms):
        which = "before" if old.gpu.graph_ms else "after"
        yield f"CUDA graphs were traced as wholes only {which}, so the kernels inside them are missing there."
    if old.ranks and new.ranks and old.ranks.world_size != new.ranks.world_size:
        yield f"The jobs differ in size: {old.ranks.world_size} ranks before, and {new.ranks.world_size} after."
    if old.serving and new.serving:
        yield from _traffic(old.serving, new.serving)
    elif before.unit == after.unit == "step":
        yield from _steps(before, after)


def _kinds(before: Run, after: Run) -> Iterator[str]:
    old, new = before.summary, after.summary
    if before.is_ncu != after.is_ncu:
        yield (
            "Nsight Compute runs each launch alone, with empty caches, and has no step time. Its kernel times differ "
            "from a timeline's even for the same job."
        )
    elif old.source.tool != new.source.tool:
        yield f"The tools differ ({old.source.tool}, then {new.source.tool}), and each slows the CPU in its own way."
    if before.is_ncu and after.is_ncu and "launch" in (before.unit, after.unit):
        if old.gpu.kernel_count != new.gpu.kernel_count:
            yield (
                f"ncu measured {old.gpu.kernel_count} launches before and {new.gpu.kernel_count} after, so the totals "
                "are not compared. A new or gone kernel may only have been left out."
            )
    elif before.unit != after.unit:
        remedy = " Try --whole or --step-range." if {before.unit, after.unit} == {"step", "capture"} else ""
        yield (
            f"Before has {_HOLDS[before.unit]} and after has {_HOLDS[after.unit]}, so only shares and times per launch "
            f"are compared.{remedy}"
        )
    elif before.unit == "capture":
        yield "Without steps these are totals, which compare only if both captures hold the same amount of work."


def _other_gpus(old: list[str], new: list[str]) -> bool:
    """Where a capture doesn't name its GPUs, only their number can be compared."""
    unnamed = any(re.fullmatch(r"GPU \d+", name) for name in old + new)
    return bool(old and new) and (len(old) != len(new) if unnamed else sorted(old) != sorted(new))


def _gpus(devices: list[str]) -> str:
    return " and ".join(name if count == 1 else f"{count} x {name}" for name, count in Counter(devices).items())


def _steps(before: Run, after: Run) -> Iterator[str]:
    old, new = before.summary.steps, after.summary.steps
    if old.stage and new.stage and old.stage != new.stage:
        yield f"The stages differ: {old.stage} before, and {new.stage} after."
    for what in ("samples", "tokens"):
        was, became = (getattr(run.summary.throughput, f"{what}_per_step") for run in (before, after))
        if was and became and not math.isclose(was, became, rel_tol=_UNLIKE_BATCH):
            yield f"A step has {as_number(was)} {what} before, and {as_number(became)} after, so go by throughput."
            break
    then, now = before.spread.optimizer_steps, after.spread.optimizer_steps
    if then and now and old.count and new.count and then * new.count != now * old.count:
        yield (
            f"The optimizer ran in {then} of {old.count} steps before, and in {now} of {new.count} after. Make `count` "
            "a multiple of the gradient accumulation."
        )


def _traffic(old: Serving, new: Serving) -> Iterator[str]:
    low, high = sorted((max(old.concurrency, 1), max(new.concurrency, 1)))
    if high > low * _UNLIKE_LOAD:
        yield (
            f"The load differs: concurrency was {old.concurrency:.1f} before, and {new.concurrency:.1f} after. "
            "Latency rises with load."
        )
    if set(old.handlers) != set(new.handlers):
        yield "The calls went to different handlers."
    if old.failed or new.failed:
        yield f"Latency leaves out failed calls: {old.failed} of {old.calls} before, {new.failed} of {new.calls} after."
