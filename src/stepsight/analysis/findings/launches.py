"""The finding about a GPU that has nothing queued."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.intervals import Intervals, covering, length, overlap
from stepsight.analysis.queue import long_gaps
from stepsight.summary.figures import Evidence
from stepsight.summary.formats import as_time

_MOST_PHASES = 30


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
        fix = advice.launch_less(facts.job)
    message += f".{facts.profiler_caveat()}"
    return Claim(title=title, lost_ms=losses.launch_ms, message=message, fix=fix, evidence=evidence)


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


RULES = [Rule("launch-bound", launch_bound, cause="host")]
