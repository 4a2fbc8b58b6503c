"""The `straggler` finding, and taking its time out of the findings that would blame it again."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from stepsight.analysis.findings import QUIET_BELOW_PCT, RULES, ranked
from stepsight.analysis.findings.rule import Cause
from stepsight.analysis.ranks.straggler import Straggler
from stepsight.analysis.units import pct
from stepsight.summary import Summary
from stepsight.summary.figures import Evidence, Finding
from stepsight.summary.formats import as_ms, clip, per_unit
from stepsight.summary.ranks import Rank, name_ranks

_EVEN_BATCHES = (
    "Give every rank batches of equal size and length (bucket by length, `drop_last=True`), and look for code that "
    "only this rank runs."
)
_FIXES = {
    "data": "Check this rank's shard, disk and CPU cores. Raise the DataLoader's `num_workers` and `prefetch_factor`, "
    "and spread large samples evenly with a shuffling `DistributedSampler`.",
    "to_device": "Use `pin_memory=True`, and bind this rank to the CPU socket next to its GPU (`srun --cpu-bind`, "
    "`numactl`). Check the link's width with `nvidia-smi -q`.",
    "optimizer": "Look for work that only this rank does around `optimizer.step()`, such as an EMA or logging, and "
    "spread the optimizer's state evenly.",
    "": "Look for work that only this rank does, such as logging, metrics or saving. Do it less often "
    "(`log_every_n_steps`), or in a background thread.",
}
_HOST_FIX = f"{_EVEN_BATCHES} If there is none, check that no other process shares its CPU cores."
_GPU_FIX = (
    f"{_EVEN_BATCHES} If the work is equal, its GPU is slow or shared: look for throttling with "
    "`nvidia-smi -q -d PERFORMANCE`, and leave that node out."
)


class _ExtraWork(NamedTuple):
    """Where the straggler spends its extra time."""

    on_gpu: bool
    phase: str  # The one with the most of it. "" is no phase.
    ms: float  # In that phase, per step.


def blame(summary: Summary, own: Rank, found: Straggler | None, skew_ms: float) -> int | None:
    """Rewrite the findings, which are those of the rank `own`. Gives the straggler, if it is worth naming."""
    count, window_ms = summary.steps.count or 1, summary.window_ms or 0
    whole_ms = min(window_ms - skew_ms, (summary.steps.baseline_ms or window_ms) * count)  # With the profiler off.
    least_ms = window_ms * QUIET_BELOW_PCT / 100
    findings = list(summary.findings or ())

    def of_causes(causes: list[Cause]) -> list[Finding]:
        ids = [rule.id for cause in causes for rule in RULES if rule.cause == cause]
        return [each for id in ids for each in findings if each.id == id]

    def deduct(causes: list[Cause], amount_ms: float, why: str) -> None:
        for each in of_causes(causes):
            if (taken := min(amount_ms, each.lost_ms)) > 0:
                amount_ms, left = amount_ms - taken, each.lost_ms - taken
                findings.remove(each)
                if left >= least_ms:
                    share = None if each.lost_pct is None else round(each.lost_pct * left / each.lost_ms, 4)
                    message = f"{each.message} Its gain leaves out {_time(summary, taken)} {why}."
                    findings.append(replace(each, lost_ms=round(left, 6), lost_pct=share, message=message))

    if skew_ms and (exposed := of_causes(["communication"])):
        real_ms = (own.exposed_communication_ms or 0) * count - skew_ms
        if (excess_ms := exposed[0].lost_ms - real_ms) > least_ms / 2:
            deduct(["communication"], excess_ms, "of waiting for other ranks' profilers to start")
    lost_ms = found.gain_ms * count * whole_ms / (window_ms - skew_ms) if found and window_ms > skew_ms else 0
    if found is None or lost_ms < least_ms:
        found = None
    else:
        extra = _extra_work(found)
        why = f"of waiting for rank {found.rank.rank}, the straggler"
        if summary.ranks and summary.ranks.summed:
            deduct(["communication", "input", "host"], lost_ms, why)
        elif own.rank not in (found.rank.rank, *found.also):
            # A GPU is idle while its host waits in a collective of gloo's.
            deduct(["communication", "host"], lost_ms, why)
        else:
            deduct(_causes(extra), lost_ms, "by which this rank is slower than the others")
        findings.append(_finding(summary, found, extra, lost_ms=lost_ms, whole_ms=whole_ms))
        if summary.attainable_step_ms is not None:
            summary.attainable_step_ms = min(summary.attainable_step_ms, round(max(whole_ms - lost_ms, 0) / count, 4))
    if findings or summary.findings is not None:
        summary.findings = ranked(findings)
    return None if found is None else found.rank.rank


def _causes(extra: _ExtraWork) -> list[Cause]:
    """The causes under which the straggler's own findings count its extra work."""
    causes: list[Cause] = ["copies"] if extra.phase == "to_device" else []
    if extra.on_gpu:
        return [*causes, "kernels"]
    return ["input", "pause", "host"] if extra.phase in ("data", "") else [*causes, "pause", "host"]


def _extra_work(found: Straggler) -> _ExtraWork:
    slow, typical = found.rank, found.typical
    in_kernels = (slow.kernel_ms or 0) - (typical.kernel_ms or 0)
    on_gpu = slow.work_ms is not None and in_kernels > (found.work_ms - found.typical_ms) / 2
    own, usual = (slow.gpu_ms, typical.gpu_ms) if on_gpu else (slow.host_ms, typical.host_ms)
    extra = {name: time - usual.get(name, 0) for name, time in own.items()}
    if not extra or (most := max(extra.values())) <= 0:
        return _ExtraWork(on_gpu, "", 0)
    # Ranges nest, and the innermost says the most.
    phase = min((name for name in extra if extra[name] >= 0.9 * most), key=own.__getitem__)
    return _ExtraWork(on_gpu, phase, extra[phase])


def _finding(summary: Summary, found: Straggler, extra: _ExtraWork, *, lost_ms: float, whole_ms: float) -> Finding:
    on_gpu, phase, extra_ms = extra
    rank, count = found.rank.rank, summary.steps.count or 1
    what = (
        "on its own work"
        if found.rank.work_ms is not None
        else "outside the phases in which it may wait for other ranks"
    )
    message = (
        f"Rank {rank} spends {_time(summary, found.work_ms * count)} {what}, and a "
        f"typical rank {as_ms(found.typical_ms)}, so the others wait for it."
    )
    if extra_ms:
        where = f"in `{clip(phase.replace('`', ' '), 80)}`" if phase else "outside the marked phases"
        message += f" It takes {as_ms(extra_ms)} longer {where}, {'in its kernels' if on_gpu else 'on the CPU'}."
    if found.also:
        message += f" The gain needs {name_ranks(found.also)}, also slow, to be fixed too."
    if not summary.steps.baseline_ms:
        message += " Part of this may be profiler overhead, which was not measured."
    evidence: Evidence = {
        "rank": rank,
        "work_ms": round(found.work_ms * count, 4),
        "typical_work_ms": round(found.typical_ms * count, 4),
        "wait_ms": round(found.gain_ms * count, 4),
    }
    if phase:
        evidence |= {"phase": phase, "phase_extra_ms": round(extra_ms * count, 4)}
    if on_gpu:
        fix = _GPU_FIX
    elif not phase and len(found.rank.host_ms) == 1:  # No phase is marked at all.
        fix = _HOST_FIX
    else:
        fix = _FIXES.get(phase, _HOST_FIX)
    return Finding(
        id="straggler",
        lost_ms=round(lost_ms, 6),
        message=message,
        fix=fix,
        title=f"The other ranks wait for rank {rank}",
        lost_pct=pct(lost_ms, whole_ms),
        evidence=evidence,
    )


def _time(summary: Summary, total_ms: float) -> str:
    return as_ms(summary.per_step(total_ms)) + per_unit(summary)
