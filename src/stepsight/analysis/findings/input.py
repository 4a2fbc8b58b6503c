"""The finding about a step that waits for its batch."""

from __future__ import annotations

import math

from stepsight.analysis.advice import loading
from stepsight.analysis.findings.fetches import Fetches, fetches_of
from stepsight.analysis.findings.host_time import host_span, input_time
from stepsight.analysis.findings.lines import Line, line_within
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.loader import Loader, loader_of
from stepsight.analysis.queue import LONG_GAP_NS
from stepsight.analysis.units import ms
from stepsight.summary.formats import as_time

_LOADERS_FILE = "dataloader.py:"  # Where torch waits for its workers.
_LEAST_LINE_SHARE = 0.15


def input_stall(facts: Facts) -> Claim | None:
    claim = _without_gpu(facts) if facts.losses is None else _with_gpu(facts, facts.losses.input_ms)
    if claim is None:
        return None
    loader, line = loader_of(facts.job), _fetching_line(facts)
    fetches = fetches_of(facts, max(claim.lost_ms, 0), loader.workers or 0)
    is_mostly_missed = fetches.missed_ms * (facts.summary.steps.count or 0) > claim.lost_ms
    if fetches.missed_ms:
        _add_missed_waits(claim, facts, fetches)
    if facts.serving:
        claim.fix = loading.prepare_requests_together()
    elif not loader.workers:
        _describe_no_workers(claim, facts, loader, fetches)
    elif line and line.share > 0.5 and _LOADERS_FILE not in line.name and not is_mostly_missed:
        claim.message += " That time is work in the job's own process, not a wait for the loader's workers."
        claim.evidence["workers"] = "bypassed"
        claim.fix = loading.MOVE_INTO_WORKERS
    else:
        _describe_workers(claim, facts, loader, loader.workers, fetches)
        line = None  # It would only be the one that asks for the batch.
    if line:
        claim.message += f" {line.share:.0%} of the time for input is spent {line.place}."
        claim.evidence["line"] = line.text
    known = {"num_workers": loader.workers, "cores": loader.cores}
    claim.evidence |= {key: value for key, value in known.items() if value is not None}
    return claim


def _with_gpu(facts: Facts, idle_ms: float) -> Claim:
    message = f"The GPU is idle for {facts.time(idle_ms)} "
    claim = Claim(title="The GPU waits for input", lost_ms=idle_ms, message=message, fix="")
    claim.evidence["idle_ms"] = idle_ms
    if (data := facts.summary.phases.get("data")) is not None:
        claim.message += f"while the CPU fetches input, which takes {facts.time(data.host_ms)}."
        claim.evidence["data_ms"] = data.host_ms
    else:
        unit = "call" if facts.serving else "step"
        event = f"the {unit}'s first launch" if facts.summary.steps.count else "batches are copied to it"
        claim.message += f"before {event}. No `data` phase is marked, so that counts as input."
    return claim


def _without_gpu(facts: Facts) -> Claim | None:
    data, steps = facts.summary.phases.get("data"), facts.summary.steps
    if data is None or not steps.count or facts.serving:
        return None
    fetching_ms = data.host_ms - (0 if facts.pauses is None else facts.pauses.in_phase_ms("data"))
    return Claim(
        title="The step waits for input",
        lost_ms=min(fetching_ms / steps.count - ms(LONG_GAP_NS), steps.baseline_ms or math.inf) * steps.count,
        message=f"Fetching input takes {facts.time(data.host_ms)}, and no GPU work was recorded that could hide it.",
        fix="",
        evidence={"data_ms": data.host_ms},
    )


def _fetching_line(facts: Facts) -> Line | None:
    if (scope := facts.scope) is None:
        return None
    line = line_within(
        facts, {process: input_time(scope, process, host_span(scope, process)) for process in scope.host}
    )
    return line if line and line.share >= _LEAST_LINE_SHARE else None


def _add_missed_waits(claim: Claim, facts: Facts, fetches: Fetches) -> None:
    missed_ms = fetches.missed_ms * (facts.summary.steps.count or 0)
    claim.lost_ms = max(claim.lost_ms, 0) + missed_ms
    claim.message += (
        f" The unprofiled steps lose {facts.time(claim.lost_ms)}; a loader can get ahead while the profiler starts."
    )
    claim.evidence["missed_ms"] = missed_ms


def _describe_no_workers(claim: Claim, facts: Facts, loader: Loader, fetches: Fetches) -> None:
    if loader.workers == 0:
        claim.message += " The loader has no workers, so the job's own process makes each batch."
        claim.evidence["workers"] = "missing"
    claim.fix = loading.add_workers(facts.job, fetches.workers_needed(0), has_gpu=facts.losses is not None)


def _describe_workers(claim: Claim, facts: Facts, loader: Loader, workers: int, fetches: Fetches) -> None:
    needed, are_uneven = fetches.workers_needed(workers), fetches.are_uneven(workers)
    subject = "The loader's one worker is" if workers == 1 else f"The loader's {workers} workers are"
    if are_uneven:
        shortest, longest = as_time(min(fetches.waits)), as_time(max(fetches.waits))
        claim.message += f" {subject} unevenly slow: waits come irregularly, and last from {shortest} to {longest}."
        claim.evidence["workers"] = "uneven"
        claim.fix = loading.even_out(facts.job, needed, fetches.prefetch_needed(workers, loader.prefetch_factor or 2))
        return
    claim.message += (
        f" {subject} too few: a step's input takes a worker {as_time(fetches.batch_ms(workers))}, and is needed every "
        f"{as_time(fetches.fed_ms)}."
    )
    if are_uneven is None:
        claim.message += " Too few steps were timed to see whether some batches are slower than others."
    if loader.most_workers is not None and workers >= loader.most_workers:
        claim.message += f" The machine has no more cores to give: this rank may use {loader.cores}."
        claim.evidence["workers"] = "out of cores"
        claim.fix = loading.work_less(facts.job, needed)
    else:
        claim.evidence["workers"] = "too few"
        claim.fix = loading.add_workers(facts.job, needed, has_gpu=facts.losses is not None)


RULES = [Rule("input-stall", input_stall, cause="input")]
