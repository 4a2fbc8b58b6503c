"""The one time that a comparison leads with, and the gate on it."""

from __future__ import annotations

import math

from stepsight.analysis.compare.run import Run, positive
from stepsight.analysis.noise import Estimate, judge, typical_scatter_pct
from stepsight.summary.comparison import Basis, Change, Comparison, Gate, Unit
from stepsight.summary.formats import as_ms

# Allowances for what differs between two runs of one job, which no window's own steps can show.
GPU_DRIFT_PCT = 2
HOST_DRIFT_PCT = 5

_GPU_BOUND_PCT = 90
_UNLIKE_SLOWDOWN_PCT = 10
_SLOW_BASELINE_PCT = 10  # Slower than its own window by this much, a baseline gets a caution.


def headline(before: Run, after: Run, cautions: list[str], notes: list[str]) -> tuple[Basis | None, Change | None]:
    if before.unit != after.unit or before.is_ncu != after.is_ncu:
        return None, None
    runs = before, after
    basis: Basis
    if before.is_ncu:
        if before.unit == "launch" and before.summary.gpu.kernel_count != after.summary.gpu.kernel_count:
            return None, None
        basis, times = "kernel_time", [run.per_unit(run.summary.gpu.kernel_ms) for run in runs]
    elif before.unit == "capture":
        basis, times = "duration", [run.summary.window_ms for run in runs]
    else:
        basis, times = "latency" if before.unit == "call" else "step", [run.profiled_ms for run in runs]
    old, new = map(positive, times)
    if not (old and new):
        cautions.append(f"{after.path if old else before.path} has no time above zero to compare.")
        return None, None
    # A job that keeps the GPU busy even while a profiler slows its host is not at the host's mercy.
    gpu_bound = all(run.is_ncu or (run.summary.gpu.busy_pct or 0) >= _GPU_BOUND_PCT for run in runs)
    drift = GPU_DRIFT_PCT if gpu_bound and before.unit != "call" else HOST_DRIFT_PCT

    old_base, new_base = before.unprofiled_ms, after.unprofiled_ms
    if old_base and new_base and _share_a_baseline(before, after):
        cautions.append(
            "These windows share one baseline, which can't tell them apart. The verdict is on the profiled."
        )
    elif old_base and new_base:
        basis = "unprofiled_latency" if before.unit == "call" else "unprofiled_step"
        estimates = _baseline_estimate(before, old_base), _baseline_estimate(after, new_base)
        # A profiler speeds nothing up, so whatever a baseline has over its own window is chance.
        chance_ms = max(old_base - old, 0) + max(new_base - new, 0)
        change = judge(*estimates, drift + 100 * chance_ms / min(old_base, new_base))
        cautions += _baseline_cautions(old, new, old_base, new_base)
        notes.append(_noise_note(before.unit, estimates, drift))
        if change.spread_known and (lacking := _sides(*(run.spread.baseline_error_pct is None for run in runs))):
            notes.append(f"The baseline's own spread is not known for {lacking}, so the window's stands in for it.")
        return basis, change
    elif old_base or new_base:
        lacking = _sides(not old_base, not new_base)
        cautions.append(f"There is no usable baseline {lacking}, so the verdict includes profiler overhead.")
    estimates = before.estimate(old, before.spread.step_error_pct), after.estimate(new, after.spread.step_error_pct)
    notes.append(_noise_note(before.unit, estimates, drift))
    return basis, judge(*estimates, drift)


def _share_a_baseline(before: Run, after: Run) -> bool:
    """Whether they are two windows of one job, so close that the second took over the first's baseline."""
    old, new = before.summary.steps, after.summary.steps
    return bool(old.baseline_blocks_ms) and old.baseline_blocks_ms == new.baseline_blocks_ms and old.first != new.first


def _baseline_estimate(run: Run, baseline_ms: float) -> Estimate:
    """Where the baseline's spread was not recorded, its steps are taken to scatter as the window's typical ones do.

    A window's first step holds the profiler's start, which says nothing of the baseline.
    """
    spread = run.spread
    if spread.baseline_error_pct is not None:
        return Estimate(baseline_ms, spread.baseline_error_pct, spread.baseline_degrees_of_freedom)
    if run.unit == "call":
        return run.estimate(baseline_ms, spread.step_error_pct)
    if (scatter_pct := typical_scatter_pct(spread.step_ms)) is None:
        return Estimate(baseline_ms)
    return run.estimate(
        baseline_ms, scatter_pct / math.sqrt(len(run.summary.steps.baseline_blocks_ms or spread.step_ms))
    )


def _baseline_cautions(old: float, new: float, old_base: float, new_base: float) -> list[str]:
    slow = _sides(*(base > time * (1 + _SLOW_BASELINE_PCT / 100) for base, time in ((old_base, old), (new_base, new))))
    profiled = f"As profiled, it went from {as_ms(old)} to {as_ms(new)} ({100 * (new / old - 1):+.1f}%)."
    if slow:
        return [f"The baseline {slow} is slower than its window, so it may hold warm-up or a stall. {profiled}"]
    then, now = 100 * (old / old_base - 1), 100 * (new / new_base - 1)
    if abs(then - now) > _UNLIKE_SLOWDOWN_PCT:
        overheads = f"Profiler overhead was {then:.0f}% before and {now:.0f}% after"
        return [f"{overheads}, and the phases' CPU times include it. {profiled}"]
    return []


def _noise_note(unit: Unit, estimates: tuple[Estimate, Estimate], drift_pct: float) -> str:
    """It gives no figure, since the verdict's is the one that decides."""
    if lacking := _sides(*(each.variance is None for each in estimates)):
        return (
            f"No spread is known for {lacking}, which takes several steps and a summary that has `spread`. "
            "The verdict allows only for drift between runs, and the noise may be far more."
        )
    note = f"Noise is how far two runs of the same code could differ, from the {unit}s' spread and drift between runs."
    return f"{note} A busy CPU can drift by far more." if drift_pct == HOST_DRIFT_PCT else note


def _sides(before: bool, after: bool) -> str:
    """Name the sides of which something holds. Empty for neither."""
    return " and ".join(name for name, holds in (("before", before), ("after", after)) if holds)


def gate(comparison: Comparison, limit_pct: float) -> Gate:
    """The measured change decides. Were noise an excuse, the noisiest job could regress the most."""
    change = comparison.headline
    if change is None or change.change_pct is None or comparison.basis in ("duration", "kernel_time"):
        return Gate(
            limit_pct,
            passed=None,
            message="there is no step time to compare. Give two timelines that both have steps (see --step-range, and "
            "leave out --whole), or that both have finished calls.",
        )
    limit = f"the limit of {limit_pct:g}%"
    digits = next((each for each in (1, 2, 3) if round(change.change_pct, each) != limit_pct), 4)
    measured = f"{change.change_pct:+.{digits if change.change_pct else 1}f}%"
    if change.change_pct > limit_pct:
        doubt = (
            " It is within noise, though. Record more steps, or raise the limit." if change.verdict == "same" else ""
        )
        return Gate(limit_pct, passed=False, message=f"{measured} is over {limit}.{doubt}")
    could_be_over = change.change_ms != 0 and 100 * (change.change_ms + change.noise_ms) / change.before_ms > limit_pct
    doubt = " Noise could hide a slowdown over it." if could_be_over else ""
    return Gate(limit_pct, passed=True, message=f"{measured} is within {limit}.{doubt}")
