"""The one time that a comparison leads with, and the gate on it."""

from __future__ import annotations

import math

from stepsight.analysis.compare.run import Run, positive
from stepsight.analysis.noise import judge
from stepsight.summary.comparison import Basis, Change, Comparison, Gate
from stepsight.summary.formats import as_ms

# Allowances for what differs between two runs of one job, which no window's own steps can show.
GPU_DRIFT_PCT = 2
HOST_DRIFT_PCT = 5

_GPU_BOUND_PCT = 90
_UNLIKE_SLOWDOWN_PCT = 10
_LEAST_SLOWDOWN_PCT = -5  # A profiler speeds nothing up, so under this the baseline caught warm-up or a stall.
_MOST_SLOWDOWN_PCT = 100  # Over this, more than the profiler may have slowed the window.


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
        basis, times = _step_times(before, after, cautions, notes)
    old, new = map(positive, times)
    if not (old and new):
        cautions.append(f"{after.path if old else before.path} has no time above zero to compare.")
        return None, None
    gpu_bound = all(run.is_ncu or (run.summary.gpu.busy_pct or 0) >= _GPU_BOUND_PCT for run in runs)
    drift = GPU_DRIFT_PCT if gpu_bound and before.unit != "call" else HOST_DRIFT_PCT
    change = judge(
        before.estimate(old, before.spread.step_error_pct), after.estimate(new, after.spread.step_error_pct), drift
    )
    if change.spread_known:
        note = f"Noise is the 95% interval from the {before.unit}s' spread, widened by {drift}% for drift between runs."
        if drift == HOST_DRIFT_PCT:
            note += " A busy host can drift by far more."
        notes.append(note)
    else:
        lacking = [name for name, run in (("before", before), ("after", after)) if run.spread.step_error_pct is None]
        notes.append(
            f"No spread is known for {' or '.join(lacking) or 'these runs'}, which takes several steps and a summary "
            f"that has `spread`. Noise allows {drift}% for drift between runs, and may be far more."
        )
    return basis, change


def _step_times(before: Run, after: Run, cautions: list[str], notes: list[str]) -> tuple[Basis, list[float | None]]:
    """The profiled times, unless the profiler cost the two runs differently and both were also timed without it."""
    basis: Basis = "latency" if before.unit == "call" else "step"
    profiled, unprofiled_times = [_profiled(before), _profiled(after)], [_unprofiled(before), _unprofiled(after)]
    (old, new), (old_base, new_base) = profiled, unprofiled_times
    if not (old and new and old_base and new_base):
        return basis, profiled
    then, now = 100 * (old / old_base - 1), 100 * (new / new_base - 1)
    costs = f"The profiled time is {then:+.0f}% on the unprofiled before, and {now:+.0f}% after"
    # Under one tool, a window that outgrew its baseline may be a job that slowed down, and must not be excused.
    # Equal baselines are one measurement, which close windows of a job share.
    overhead_fell = then - now > _UNLIKE_SLOWDOWN_PCT and old_base != new_base
    tools_differ = before.summary.source.tool != after.summary.source.tool
    if (overhead_fell or tools_differ) and _has_sound_baseline(before) and _has_sound_baseline(after):
        cautions.append(
            f"{costs}, so the verdict is on the unprofiled. The tables are of the profiled: {_both(old, new)}."
        )
        notes.append("Unprofiled times have no spread of their own, and borrow the window's.")
        return "unprofiled_step", unprofiled_times
    if abs(then - now) > _UNLIKE_SLOWDOWN_PCT:
        cautions.append(f"{costs}. The verdict is on the profiled. Unprofiled: {_both(old_base, new_base)}.")
    return basis, profiled


def _both(old: float, new: float) -> str:
    return f"{as_ms(old)} to {as_ms(new)} ({100 * (new / old - 1):+.1f}%)"


def _profiled(run: Run) -> float | None:
    summary = run.summary
    if summary.serving:
        return positive(summary.serving.latency.p50_ms)
    return positive(run.per_unit(summary.window_ms) if summary.steps.mean_ms is None else summary.steps.mean_ms)


def _unprofiled(run: Run) -> float | None:
    summary = run.summary
    return positive(summary.serving.unprofiled_p50_ms if summary.serving else summary.steps.baseline_ms)


def _has_sound_baseline(run: Run) -> bool:
    """Whether a baseline is of the same work as the window. If the step time was edited, it no longer is."""
    steps = run.summary.steps
    if steps.mean_ms is None or steps.baseline_ms is None or steps.slowdown_pct is None:
        return False
    as_recorded = math.isclose(steps.mean_ms, steps.baseline_ms * (1 + steps.slowdown_pct / 100), rel_tol=1e-3)
    return as_recorded and _LEAST_SLOWDOWN_PCT <= steps.slowdown_pct <= _MOST_SLOWDOWN_PCT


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
