"""The finding about a host that waits for the GPU."""

from __future__ import annotations

import numpy as np

from stepsight.analysis import advice
from stepsight.analysis.findings.bulk import BULK_BYTES
from stepsight.analysis.findings.lines import waiting_line
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.units import ms
from stepsight.summary.figures import Evidence
from stepsight.summary.fixes import join_fix, split_fix

MANY_SYNCS = 5  # In a step.

# For each kind of synchronization: what it is, and its advice.
_SYNCS = {
    "read": ("reading a value from the GPU (`.item()`, `if tensor`, `print`, a boolean mask)", advice.read_less),
    "fetch": ("copying tensors to the CPU (`.cpu()`, `.numpy()`)", advice.fetch_results),
    "send": (
        "blocking copies to the GPU (`.to(device)`, `torch.tensor(..., device=...)`)",
        advice.send_without_waiting,
    ),
    "wait": ("explicit waits (`torch.cuda.synchronize()`, `empty_cache()`)", advice.wait_less),
}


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
    what, advise = _SYNCS[str(waits["waited"].groupby(kinds).sum().idxmax())]
    prose, snippet = split_fix(advise(facts.job))
    message = (
        f"The CPU stops for the GPU {facts.count(count, 'time')}, mostly for {what}, and waits {facts.time(waited)}."
    )
    evidence: Evidence = {"syncs": count, "waited_ms": waited}
    if line := waiting_line(facts):
        message += f" The longest wait is at {code(line)}."
        evidence["line"] = line
    else:
        prose += ' `torch.cuda.set_sync_debug_mode("warn")` names the lines.'
    steps = facts.summary.steps.count
    if losses.sync_ms < 0.02 * losses.unprofiled_ms:
        message += " That costs little now, but it keeps the CPU from running ahead, and rules out CUDA graphs."
    else:
        message += " The GPU then sits idle while the CPU catches up." + facts.profiler_caveat()
    title, many = "The CPU waits for the GPU", bool(steps and count >= MANY_SYNCS * steps)
    fix = join_fix(prose, snippet)
    return Claim(title=title, lost_ms=losses.sync_ms, message=message, fix=fix, evidence=evidence, always_shown=many)


RULES = [Rule("host-sync", host_sync, cause="host")]
