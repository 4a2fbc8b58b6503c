"""The `straggler` finding, and taking its time out of the findings that would blame it again."""

from __future__ import annotations

from msgspec.structs import replace

from stepsight.analysis.findings import QUIET_BELOW_PCT
from stepsight.analysis.ranks.straggler import Straggling
from stepsight.analysis.units import pct
from stepsight.summary import Finding, Summary
from stepsight.summary.formats import as_ms, clip, per_unit
from stepsight.summary.ranks import Rank, name_ranks

_EXPOSED = "exposed-communication"
_IDLE = ("launch-bound", "host-sync")
_ON_KERNELS = ("fp32-matmul", "misaligned-matmul", "low-occupancy", "uncoalesced-access")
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


def blame(summary: Summary, own: Rank, found: Straggling | None, skew_ms: float) -> int | None:
    """Rewrite the findings, which are those of the rank `own`. Gives the straggler, if it is worth naming."""
    count, window_ms = summary.steps.count or 1, summary.window_ms or 0
    whole_ms = min(window_ms - skew_ms, (summary.steps.baseline_ms or window_ms) * count)  # With the profiler off.
    least_ms = window_ms * QUIET_BELOW_PCT / 100
    findings = list(summary.findings or ())

    def take(kinds: tuple[str, ...], amount_ms: float, why: str) -> None:
        for each in sorted((each for each in findings if each.id in kinds), key=lambda each: kinds.index(each.id)):
            if (taken := min(amount_ms, each.lost_ms)) > 0:
                amount_ms, left = amount_ms - taken, each.lost_ms - taken
                findings.remove(each)
                if left >= least_ms:
                    share = each.lost_pct and round(each.lost_pct * left / each.lost_ms, 4)
                    message = f"{each.message} Its gain leaves out {_time(summary, taken)} {why}."
                    findings.append(replace(each, lost_ms=round(left, 6), lost_pct=share, message=message))

    if skew_ms and (exposed := next((each for each in findings if each.id == _EXPOSED), None)):
        real_ms = (own.exposed_communication_ms or 0) * count - skew_ms
        if exposed.lost_ms - real_ms > least_ms / 2:
            take((_EXPOSED,), exposed.lost_ms - real_ms, "of waiting for other ranks' profilers to start")
    lost_ms = found.gain_ms * count * whole_ms / (window_ms - skew_ms) if found and window_ms > skew_ms else 0
    if found is None or lost_ms < least_ms:
        found = None
    else:
        on_gpu, phase, extra_ms = _cause(found)
        why = f"of waiting for rank {found.rank.rank}, the straggler"
        if summary.ranks and summary.ranks.summed:
            take((_EXPOSED, "input-stall", *_IDLE), lost_ms, why)
        elif own.rank not in (found.rank.rank, *found.also):
            # A GPU is idle while its host waits in a collective of gloo's.
            take((_EXPOSED, *_IDLE), lost_ms, why)
        else:
            kinds = _ON_KERNELS if on_gpu else ("input-stall", *_IDLE)[phase not in ("data", "") :]
            kinds = ("pageable-copy", "exposed-copy", *kinds) if phase == "to_device" else kinds
            take(kinds, lost_ms, "by which this rank is slower than the others")
        findings.append(_finding(summary, found, on_gpu, phase, extra_ms, lost_ms, whole_ms))
    if findings or summary.findings is not None:
        summary.findings = sorted(findings, key=lambda each: -each.lost_ms)
    return None if found is None else found.rank.rank


def _cause(found: Straggling) -> tuple[bool, str, float]:
    """Whether the extra work is its GPU's, the phase with the most of it, and how much that is in a step."""
    slow, typical = found.rank, found.typical
    in_kernels = (slow.kernel_ms or 0) - (typical.kernel_ms or 0)
    on_gpu = slow.work_ms is not None and in_kernels > (found.work_ms - found.typical_ms) / 2
    own, usual = (slow.gpu_ms, typical.gpu_ms) if on_gpu else (slow.host_ms, typical.host_ms)
    extra = {name: time - usual.get(name, 0) for name, time in own.items()}
    if not extra or (most := max(extra.values())) <= 0:
        return on_gpu, "", 0
    # Ranges nest, and the innermost says the most.
    phase = min((name for name in extra if extra[name] >= 0.9 * most), key=own.__getitem__)
    return on_gpu, phase, extra[phase]


def _finding(
    summary: Summary, found: Straggling, on_gpu: bool, phase: str, extra_ms: float, lost_ms: float, whole_ms: float
) -> Finding:
    rank, count = found.rank.rank, summary.steps.count or 1
    what = "on its own work" if found.rank.work_ms is not None else "outside the phases that can hold a wait"
    message = (
        f"Rank {rank} spends {_time(summary, found.work_ms * count)} {what}, and a "
        f"typical rank {as_ms(found.typical_ms)}, so the others wait for it."
    )
    if extra_ms:
        where = f"in `{clip(phase.replace('`', ' '), 80)}`" if phase else "outside the marked phases"
        message += f" It takes {as_ms(extra_ms)} longer {where}, {'in its kernels' if on_gpu else 'on the host'}."
    if found.also:
        message += f" The gain needs {name_ranks(found.also)}, also slow, to be fixed too."
    if not summary.steps.baseline_ms:
        message += " With no baseline, the profiler's own share of this is unknown."
    evidence: dict[str, float | int | str] = {
        "rank": rank,
        "work_ms": round(found.work_ms * count, 4),
        "typical_work_ms": round(found.typical_ms * count, 4),
        "wait_ms": round(found.gain_ms * count, 4),
    }
    if phase:
        evidence |= {"phase": phase, "phase_extra_ms": round(extra_ms * count, 4)}
    unmarked = not phase and len(found.rank.host_ms) == 1
    fix = _GPU_FIX if on_gpu else _HOST_FIX if unmarked else _FIXES.get(phase, _HOST_FIX)
    title = f"The other ranks wait for rank {rank}"
    return Finding("straggler", round(lost_ms, 6), message, fix, title, pct(lost_ms, whole_ms), evidence)


def _time(summary: Summary, total_ms: float) -> str:
    return as_ms(summary.per_step(total_ms)) + per_unit(summary)
