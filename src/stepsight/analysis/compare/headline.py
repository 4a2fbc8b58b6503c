"""The one time that a comparison leads with, and the gate on it."""

from __future__ import annotations

import math

from stepsight.analysis.compare.run import Run, positive
from stepsight.analysis.noise import judge
from stepsight.report.formats import as_ms
from stepsight.summary.comparison import Basis, Change, Comparison, Gate

# Allowances for what differs between two runs of one job, which no window's own steps can show.
GPU_DRIFT_PCT = 2
HOST_DRIFT_PCT = 5

_GPU_BOUND_PCT = 90
_UNLIKE_SLOWDOWN_PCT = 10
_LEAST_SLOWDOWN_PCT = -5  # A profiler speeds nothing up, so under this the baseline caught warm-up or a stall.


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
        basis, times = _paces(before, after, cautions, notes)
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
        notes.append(
            f"Noise is the 95% interval from the {before.unit}s' spread, widened by {drift}% for drift between runs."
        )
    else:
        lacking = [name for name, run in (("before", before), ("after", after)) if run.spread.step_error_pct is None]
        notes.append(
            f"No spread is known for {' or '.join(lacking) or 'these runs'}, which takes several steps and a summary "
            f"that has `spread`. Noise allows {drift}% for drift between runs, and may be far more."
        )
    return basis, change


def _paces(before: Run, after: Run, cautions: list[str], notes: list[str]) -> tuple[Basis, list[float | None]]:
    """The profiled times, unless the profiler cost the two runs differently and both were also timed without it."""
    serving = before.unit == "call"
    profiled, bare = [_profiled(before), _profiled(after)], [_unprofiled(before), _unprofiled(after)]
    other_tool = before.summary.source.tool != after.summary.source.tool
    (old, new), (old_bare, new_bare) = profiled, bare
    if old and new and old_bare and new_bare:
        slowdowns = [100 * (old / old_bare - 1), 100 * (new / new_bare - 1)]
        unlike = abs(slowdowns[0] - slowdowns[1]) > _UNLIKE_SLOWDOWN_PCT
        costs = f"The profiled time is {slowdowns[0]:+.0f}% on the unprofiled before, and {slowdowns[1]:+.0f}% after"
        # A server's latency moves with its traffic, so there a gap says little of the profiler.
        wanted = other_tool or (unlike and not serving)
        if wanted and min(slowdowns) >= _LEAST_SLOWDOWN_PCT and _as_recorded(before) and _as_recorded(after):
            cautions.append(
                f"{costs}, so the verdict is on the unprofiled. The tables are of the profiled: {_both(old, new)}."
            )
            notes.append("Unprofiled times have no spread of their own, and borrow the window's.")
            return "unprofiled_latency" if serving else "unprofiled_step", bare
        if unlike:
            cautions.append(f"{costs}. The verdict is on the profiled. Unprofiled: {_both(old_bare, new_bare)}.")
    return "latency" if serving else "step", profiled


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


def _as_recorded(run: Run) -> bool:
    """Whether the baseline still belongs to the step time. If that was edited, it is the figure that was meant."""
    steps = run.summary.steps
    if run.summary.serving:
        return True
    if steps.mean_ms is None or steps.baseline_ms is None or steps.slowdown_pct is None:
        return False
    return math.isclose(steps.mean_ms, steps.baseline_ms * (1 + steps.slowdown_pct / 100), rel_tol=1e-3)


def gate(comparison: Comparison, limit_pct: float) -> Gate:
    """The measured change decides. Were noise an excuse, the noisiest job could regress the most."""
    change = comparison.headline
    if change is None or change.change_pct is None or comparison.basis in ("duration", "kernel_time"):
        return Gate(
            limit_pct,
            None,
            "there is no step time to compare. Give two timelines that both have steps (see --step-range, and leave "
            "out --whole), or that both have finished calls.",
        )
    limit = f"the limit of {limit_pct:g}%"
    digits = next((each for each in (1, 2, 3) if round(change.change_pct, each) != limit_pct), 4)
    measured = f"{change.change_pct:+.{digits if change.change_pct else 1}f}%"
    if change.change_pct > limit_pct:
        doubt = " It is within noise, though. Record more steps, or raise the limit." * (change.verdict == "same")
        return Gate(limit_pct, False, f"{measured} is over {limit}.{doubt}")
    could_be_over = change.change_ms and 100 * (change.change_ms + change.noise_ms) / change.before_ms > limit_pct
    doubt = " Noise could hide a slowdown over it." * bool(could_be_over)
    return Gate(limit_pct, True, f"{measured} is within {limit}.{doubt}")
