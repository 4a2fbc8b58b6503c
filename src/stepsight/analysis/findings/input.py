"""The finding about a step that waits for its batch."""

from __future__ import annotations

import math

from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.queue import LONG_GAP_NS
from stepsight.analysis.units import ms
from stepsight.summary.figures import Evidence

_LOAD_AHEAD = (
    "Load batches ahead in other processes: `DataLoader(num_workers=8, persistent_workers=True, pin_memory=True)`. "
    "If it has workers already, add more, or do the decoding once, beforehand."
)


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
    fetching_ms = data.host_ms - (0 if facts.pauses is None else facts.pauses.in_phase_ms("data"))
    return Claim(
        title="The step waits for input",
        lost_ms=min(fetching_ms / steps.count - ms(LONG_GAP_NS), steps.baseline_ms or math.inf) * steps.count,
        message=f"Fetching input takes {facts.time(data.host_ms)}, and no GPU work was recorded that could hide it.",
        fix=_LOAD_AHEAD,
        evidence={"data_ms": data.host_ms},
    )


RULES = [Rule("input-stall", input_stall, cause="input")]
