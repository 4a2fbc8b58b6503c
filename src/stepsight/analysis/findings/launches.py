"""The finding about a GPU that has nothing queued."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from stepsight import markers
from stepsight.analysis import advice
from stepsight.analysis.findings.lines import Line, idle_lines
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.intervals import Intervals, covering, elapsed, length, overlap
from stepsight.analysis.queue import long_gaps
from stepsight.summary.formats import as_time

_MOST_PHASES = 30
_LEAST_NAMED_SHARE = 0.1  # Of the gain, for lines to be worth a mention.
_LEAST_RARE_GAP_MS = 20  # A profiler can stall a step for a few milliseconds.
# Inductor's generated code, and the calls of autograd and of the optimizer in Lightning and accelerate.
_LAUNCHES_KERNELS = re.compile(
    rf"\b{markers.INDUCTOR_FILE}:|^(module|precision|amp|accelerator)\.py:\d+ in (backward|optimizer_step)$"
)
_SPEED_UP_LINE = (
    "Take that work out of the step: do it once beforehand, do it less often, or hand it to another process. "
    "If it loops over a tensor's elements, write it as tensor operations."
)
_RARE_GAP = (
    " The unprofiled steps lost less time this way, so the gain is the mean over those and the timed ones. "
    "The figure for profiler overhead includes the gap."
)
_FIND_HOST_CODE = (
    "Do CPU work such as metrics, logging or preprocessing less often, or move it to a worker. "
    'Mark suspects with `with stepsight.annotate("name"):` to see which one it is.'
)


def launch_bound(facts: Facts) -> Claim | None:
    counted, losses = facts.counted, facts.losses
    if counted is None or losses is None or not any(map(length, losses.gaps.values())):
        return None
    long = {process: long_gaps(gaps) for process, gaps in losses.gaps.items()}
    in_long = losses.share_in_long_gaps
    lines = [line for line in idle_lines(facts) if not _LAUNCHES_KERNELS.search(line.name)]
    # Slow code after a synchronization is cured by taking out either, so both findings may count that time.
    real_ms = max(losses.starved_ms - (losses.profiler_ms or 0), losses.launch_ms + losses.sync_ms)
    recorded_ms = losses.starved_ms * in_long * sum(line.share for line in lines)
    usual_at_lines_ms = min(recorded_ms, real_ms)
    at_lines_ms = max(usual_at_lines_ms, _rare_gap_ms(facts, long, recorded_ms))
    if not (lost_ms := max(losses.launch_ms, at_lines_ms)):
        return None
    idle_ms = losses.starved_ms if losses.profiler_ms is None else lost_ms  # As the headline has it.
    claim = Claim(
        title="The GPU waits for CPU code",
        lost_ms=lost_ms,
        message=f"The GPU is idle for {facts.time(idle_ms)}, with nothing queued.",
        fix=_SPEED_UP_LINE if lines else _FIND_HOST_CODE,
        evidence={"idle_ms": losses.starved_ms, "kernels": facts.summary.gpu.kernel_count or 0},
    )
    if lost_ms > losses.launch_ms:
        claim.evidence["shared_ms"] = lost_ms - losses.launch_ms
    # A line that waits for the backward pass is waiting for autograd to launch kernels, and can't be taken out.
    if in_long > 0.5 or (at_lines_ms > lost_ms / 2 and _phase_holding(counted.ranges, long) != "backward"):
        _describe_long_gaps(claim, facts, counted.ranges, long, in_long)
    else:
        _describe_small_kernels(claim, facts)
    if lines and at_lines_ms >= _LEAST_NAMED_SHARE * lost_ms:
        _name_lines(claim, facts, lines, at_lines_ms)
    if (rare_ms := lost_ms - max(losses.launch_ms, usual_at_lines_ms)) > 0:
        claim.evidence["rare_ms"] = rare_ms
        claim.message += _RARE_GAP
    else:
        claim.message += facts.profiler_caveat()
    return claim


def _rare_gap_ms(facts: Facts, long: dict[int, Intervals], recorded_ms: float) -> float:
    """A gap that few steps have can miss the baseline, and is still not the profiler's. It counts over both."""
    steps, holding = facts.summary.steps, _steps_holding(facts, long)
    if not (steps.count and holding and holding <= steps.count / 2 and recorded_ms >= holding * _LEAST_RARE_GAP_MS):
        return 0
    timed_share = steps.count / (steps.count + len(steps.baseline_blocks_ms or ()))
    return recorded_ms * timed_share


def _describe_small_kernels(claim: Claim, facts: Facts) -> None:
    claim.title, claim.fix = "The CPU can't launch kernels fast enough", advice.launch_less(facts.job)
    if kernels := facts.summary.gpu.kernel_count:
        each = as_time((facts.summary.gpu.kernel_ms or 0) / kernels)
        claim.message += f" It runs {facts.count(kernels, 'kernel')}, of {each} on average."


def _describe_long_gaps(
    claim: Claim, facts: Facts, ranges: pd.DataFrame, long: dict[int, Intervals], in_long: float
) -> None:
    claim.message += f" {in_long:.0%} of that is in gaps of over 1 ms"
    if phase := _phase_holding(ranges, long):
        claim.message += f", most of all in {code(phase)}"
        claim.evidence["phase"] = phase
    claim.message += "."
    count = facts.summary.steps.count
    if not count:
        claim.message += " No steps are marked, so this may be start-up, or a wait for work."
    elif (steps := _steps_holding(facts, long)) and steps <= count / 2:
        claim.message += f" Nearly all of it comes in {steps} of the {count} steps."
        claim.evidence["steps_with_gaps"] = steps


def _name_lines(claim: Claim, facts: Facts, lines: list[Line], at_lines_ms: float) -> None:
    times = [at_lines_ms * line.share / sum(each.share for each in lines) for line in lines]
    places = [f"{facts.time(time)} {line.place}" for line, time in zip(lines, times, strict=True)]
    claim.message += f" In the long gaps the CPU spends {'; '.join(places)}."
    claim.evidence |= {"line": lines[0].text, "line_ms": times[0]}


def _steps_holding(facts: Facts, gaps: dict[int, Intervals]) -> int | None:
    """The fewest steps that hold nine tenths of the gaps. The time between two steps goes with the first."""
    steps = None if facts.scope is None else facts.scope.step_ranges
    if steps is None or len(gaps) != 1:
        return None
    ((process, own),) = gaps.items()
    starts = steps.loc[steps["process"] == process, "start"].to_numpy()
    by_step = np.diff(elapsed(own, starts), append=length(own))
    return int(np.searchsorted(np.sort(by_step)[::-1].cumsum(), 0.9 * by_step.sum())) + 1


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
