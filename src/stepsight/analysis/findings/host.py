"""Findings about a GPU that waits for the host."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd

from stepsight.analysis.findings.bulk import BULK_BYTES
from stepsight.analysis.findings.losses import Losses
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.intervals import Intervals, covering, length, overlap
from stepsight.analysis.queue import LONG_GAP_NS, long_gaps
from stepsight.analysis.units import ms
from stepsight.summary.figures import Evidence
from stepsight.summary.formats import as_time

MANY_SYNCS = 5  # In a step.
_MOST_PHASES = 30
_LOAD_AHEAD = (
    "Load batches ahead in other processes: `DataLoader(num_workers=8, persistent_workers=True, pin_memory=True)`. "
    "If it has workers already, add more, or do the decoding once, beforehand."
)

# For each kind of synchronization: what it is, and its fix.
_SYNCS = {
    "read": (
        "reading a value from the GPU (`.item()`, `if tensor`, `print`, a boolean mask)",
        "Keep values on the GPU: add up `loss.detach()` and read it every hundred steps or so, give `self.log` the "
        "tensor and not `.item()`, and use `torch.where` in place of a branch or a mask.",
    ),
    "fetch": (
        "copying tensors to the host (`.cpu()`, `.numpy()`)",
        "Keep results on the GPU and fetch them rarely, or copy into a pinned tensor with `non_blocking=True`.",
    ),
    "send": (
        "blocking copies to the GPU (`.to(device)`, `torch.tensor(..., device=...)`)",
        "Use `.to(device, non_blocking=True)` on pinned tensors, and create constants once, with `register_buffer`.",
    ),
    "wait": (
        "explicit waits (`torch.cuda.synchronize()`, `empty_cache()`)",
        "Take `torch.cuda.synchronize()` and `torch.cuda.empty_cache()` out of the step. Time with CUDA events.",
    ),
}


def input_stall(facts: Facts) -> Claim | None:
    if (losses := facts.losses) is None:
        return _input_stall_without_gpu(facts)
    evidence: Evidence = {"idle_ms": losses.input_ms}
    data = facts.summary.phases.get("data")
    unit = "call" if facts.serving else "step"
    message = f"The GPU is idle for {facts.time(losses.input_ms)} "
    if data is not None:
        message += f"while the host fetches input, which takes it {facts.time(data.host_ms)}."
        evidence["data_ms"] = data.host_ms
    else:
        event = f"the {unit}'s first launch" if facts.summary.steps.count else "batches are copied to it"
        message += f"before {event}. No `data` phase is marked, so that counts as input."
    if facts.serving:
        fix = "Decode and tokenize outside the model's thread, or take several requests at once, so that they overlap."
    else:
        fix = _LOAD_AHEAD
    return Claim(title="The GPU waits for input", lost_ms=losses.input_ms, message=message, fix=fix, evidence=evidence)


def _input_stall_without_gpu(facts: Facts) -> Claim | None:
    data, steps = facts.summary.phases.get("data"), facts.summary.steps
    if data is None or not steps.count or facts.serving:
        return None
    return Claim(
        title="The step waits for input",
        lost_ms=min(data.host_ms / steps.count - ms(LONG_GAP_NS), steps.baseline_ms or math.inf) * steps.count,
        message=f"Fetching input takes {facts.time(data.host_ms)}, and no GPU work was recorded that could hide it.",
        fix=_LOAD_AHEAD,
        evidence={"data_ms": data.host_ms},
    )


def host_sync(facts: Facts) -> Claim | None:
    if (losses := facts.losses) is None:
        return None
    waits = losses.waits[~losses.waits["bulk_pageable"]]
    syncs = waits[waits["sync"]]
    if syncs.empty:
        return None
    count = float(syncs["share"].sum() if "share" in syncs else len(syncs)) / losses.processes
    waited = ms(waits["waited"].sum() / losses.processes)
    kinds = np.select(
        [waits["direction"] == "h2d", waits["direction"] != "d2h", waits["bytes"] < BULK_BYTES],
        ["send", "wait", "read"],
        "fetch",
    )
    what, fix = _SYNCS[str(waits["waited"].groupby(kinds).sum().idxmax())]
    message = (
        f"The host stops for the GPU {facts.count(count, 'time')}, mostly for {what}, and waits {facts.time(waited)}."
    )
    evidence: Evidence = {"syncs": count, "waited_ms": waited}
    if line := losses.waiting_line:
        message += f" The longest wait is at {code(line)}."
        evidence["line"] = line
    else:
        fix += ' `torch.cuda.set_sync_debug_mode("warn")` names the lines.'
    steps = facts.summary.steps.count
    if losses.sync_ms < 0.02 * losses.unprofiled_ms:
        message += " That costs little now, but it keeps the host from running ahead, and rules out CUDA graphs."
    else:
        message += " The GPU then runs dry while the host catches up." + _profiler_caveat(facts, losses)
    title, many = "The host waits for the GPU", bool(steps and count >= MANY_SYNCS * steps)
    return Claim(title=title, lost_ms=losses.sync_ms, message=message, fix=fix, evidence=evidence, always_shown=many)


def launch_bound(facts: Facts) -> Claim | None:
    gpu, counted, losses = facts.summary.gpu, facts.counted, facts.losses
    if counted is None or losses is None or not losses.launch_ms:
        return None
    long = {process: long_gaps(gaps) for process, gaps in losses.gaps.items()}
    in_long = sum(map(length, long.values())) / sum(map(length, losses.gaps.values()))
    kernels, kernel_ms = gpu.kernel_count or 0, gpu.kernel_ms or 0
    evidence: Evidence = {"idle_ms": losses.starved_ms, "kernels": kernels}
    idle_ms = losses.starved_ms if losses.profiler_ms is None else losses.launch_ms  # As the headline has it.
    message = f"The GPU is idle for {facts.time(idle_ms)}, with nothing queued"
    if in_long > 0.5:
        title = "The GPU waits for host code"
        message += f". {in_long:.0%} of that is in gaps of over 1 ms"
        if phase := _phase_holding(counted.ranges, long):
            message += f", most of all in {code(phase)}"
            evidence["phase"] = phase
        if not facts.summary.steps.count:
            message += ". No steps are marked, so this may be start-up, or a wait for work"
        fix = (
            "Move the host's own work, such as metrics, logging or preprocessing, to every Nth step or to a worker. "
            'Mark suspects with `with stepsight.annotate("name"):` to see which one it is.'
        )
    else:
        title = "The host can't launch kernels fast enough"
        if kernels:
            message += f". It runs {facts.count(kernels, 'kernel')}, of {as_time(kernel_ms / kernels)} on average"
        fix = 'Launch less: `torch.compile(model, mode="reduce-overhead")` fuses kernels into one CUDA graph. ' + (
            "Batching requests helps too." if facts.serving else "A larger batch and `fused=True` in Adam help too."
        )
    message += f".{_profiler_caveat(facts, losses)}"
    return Claim(title=title, lost_ms=losses.launch_ms, message=message, fix=fix, evidence=evidence)


def opaque_graphs(facts: Facts) -> Claim | None:
    counted, losses = facts.counted, facts.losses
    if counted is None or losses is None:
        return None
    if graph_ms := facts.summary.gpu.graph_ms:
        message = f"CUDA graphs take {facts.time(graph_ms)}, and were traced as wholes, so their kernels are unknown."
        fix = "Record with `stepsight run -- python ...`, or give nsys `--cuda-graph-trace=node`."
        evidence: Evidence = {"graph_ms": graph_ms, "hidden_ms": graph_ms / len(facts.summary.gpu.devices)}
    elif losses.unseen_ms >= 0.02 * losses.unprofiled_ms > 0 and counted.launches["graph"].any():
        message = (
            f"For {facts.time(losses.unseen_ms)} the host or its kernels wait for a GPU that shows no work. The job "
            "launches CUDA graphs, and some of their kernels seem to be missing from the capture."
        )
        fix = "Record with `stepsight run -- python ...`, or with a newer torch."
        evidence = {"unseen_ms": losses.unseen_ms, "hidden_ms": losses.unseen_ms}
    else:
        return None
    title = "CUDA graphs hide their kernels"
    return Claim(title=title, lost_ms=0, message=message, fix=fix, evidence=evidence, always_shown=True)


def _profiler_caveat(facts: Facts, losses: Losses) -> str:
    if losses.profiler_ms is None:
        return " There is no unprofiled baseline, so some of the gain may be the profiler's own slowdown."
    if losses.profiler_ms > 0.01 * losses.unprofiled_ms:
        return f" The gain leaves out the profiler's own {facts.time(losses.profiler_ms)}."
    return ""


def _phase_holding(ranges: pd.DataFrame, gaps: dict[int, Intervals]) -> str | None:
    """The shortest range that holds about as much of the gaps as any does, if that is a good part of them."""
    by_time = (ranges["end"] - ranges["start"]).groupby(ranges["name"]).sum().nlargest(_MOST_PHASES)
    held = {
        str(name): sum(
            overlap(covering(ranges[(ranges["name"] == name) & (ranges["process"] == process)]), own)
            for process, own in gaps.items()
        )
        for name in by_time.index[::-1]
    }
    enough = max(0.9 * max(held.values(), default=0), 0.3 * sum(map(length, gaps.values())))
    return next((name for name, time in held.items() if time >= enough), None)


RULES = [
    Rule("input-stall", input_stall, cause="input"),
    Rule("launch-bound", launch_bound, cause="host"),
    Rule("host-sync", host_sync, cause="host"),
    Rule("opaque-graphs", opaque_graphs),
]
