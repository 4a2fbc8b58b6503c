"""The finding about a job that keeps asking CUDA for memory, where torch's cache should serve it."""

from __future__ import annotations

from stepsight import markers
from stepsight.analysis.advice import pauses as advice
from stepsight.analysis.findings.lines import line_within
from stepsight.analysis.findings.pauses import ALLOCATING
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.intervals import covering
from stepsight.analysis.units import duration, ms
from stepsight.summary.figures import Evidence


def allocator_churn(facts: Facts) -> Claim | None:
    if facts.losses is None or facts.pauses is None or (calls := facts.pauses.allocations).empty:
        return None
    processes = facts.losses.processes
    frees, allocations = (float(each.sum()) / processes for each in (calls["frees"], ~calls["frees"]))
    calls_ms = ms(duration(calls) / processes)
    evidence: Evidence = {"allocations": allocations, "frees": frees, "calls_ms": calls_ms}
    message = (
        f"The job asks CUDA for memory {facts.count(allocations, 'time')} and gives it back "
        f"{facts.count(frees, 'time')}. Those calls take {facts.time(calls_ms)}. "
    )
    retries = markers.fact(facts.job.recorded, "window_retries", int)
    if duration(calls[calls["pinned"]]) > duration(calls) / 2:
        cause, fix = "pinned", advice.reuse_pinned_memory()
        message += "Most of that is for pinned CPU memory."
    elif retries:
        cause, fix = "retries", advice.defragment(facts.job)
        message += f"Memory is nearly full or fragmented, so torch emptied its cache to retry: {retries} in the window."
        evidence["retries"] = retries
    elif frees:
        cause, fix = "empty_cache", advice.keep_cache(facts.job)
        message += "That is what `torch.cuda.empty_cache()` does"
        message += "." if facts.job.recorded else ", and so does torch when memory is nearly full."
    else:
        cause, fix = "growth", advice.stop_growing(facts.job)
        message += "The job's memory keeps growing, as it does when shapes grow or tensors are kept."
    culprits = calls[calls["frees"]] if frees else calls
    spans = {process: covering(culprits[culprits["process"] == process]) for process in facts.pauses.scope.host}
    if line := line_within(facts, spans):
        message += f" The memory is {'freed' if frees else 'allocated'} {line.place}."
        evidence["line"] = line.name
    return Claim(
        title="The GPU waits for memory to be allocated",
        lost_ms=facts.paused_ms(ALLOCATING),
        message=message + facts.profiler_caveat(),
        fix=fix,
        evidence=evidence | {"cause": cause},
    )


RULES = [Rule("allocator-churn", allocator_churn, cause="pause")]
