"""A stall that comes once in the unprofiled steps is not part of the step time, and one that recurs is."""

from statistics import fmean

import pytest
from traces import analyse, gains, kernel, own

from stepsight import markers
from stepsight.session.baseline import baseline_facts

STALLED = [40, 1340] + [40] * 8


def window(baseline_ms, *, cpu_ms=(60,) * 5, gpu_ms=(20,) * 5, earlier_ms=(), fetches_ms=()):
    """Each step launches one kernel, which starts when the GPU is free."""
    facts = baseline_facts(baseline_ms, fmean) | {"earlier_slowest_ms": markers.listed(earlier_ms) or None}
    groups, start, gpu_free = [own(markers.window_mark(**facts), -1)], 0, 0
    for number, (on_cpu, on_gpu) in enumerate(zip(cpu_ms, gpu_ms, strict=True)):
        gpu_start = max(start, gpu_free)
        gpu_free = gpu_start + on_gpu
        groups += [own("step", start, start + on_cpu, number), kernel(start, gpu_start, gpu_free)]
        start += on_cpu
    job = markers.facts_mark(markers.JOB, fetch_ms=markers.listed(fetches_ms) or None)
    return analyse(*groups, own(job, start + 1))


@pytest.mark.parametrize(
    ("baseline_ms", "options"),
    [
        (STALLED, {}),
        (STALLED[::-1], {}),
        ([40] * 30 + [1340] + [40] * 29, {}),  # In blocks of three steps.
        (STALLED, {"earlier_ms": [30_000, 90, 41]}),  # The first was compiling.
        (STALLED, {"fetches_ms": [1] * 9}),
        (STALLED, {"cpu_ms": [60], "gpu_ms": [20]}),
    ],
)
def test_a_lone_stall_changes_no_figure_and_is_noted(baseline_ms, options):
    stalled, steady = window(baseline_ms, **options), window([40] * 10, **options)
    assert (stalled.unprofiled.step_ms, stalled.unprofiled.gpu_busy_pct) == pytest.approx((40, 50), abs=0.001)
    assert (gains(stalled), stalled.attainable_step_ms) == (gains(steady), steady.attainable_step_ms)
    assert stalled.spread.baseline_error_pct == 0
    (note,) = set(stalled.notes) - set(steady.notes)
    assert "leaves out a stall of 1.3 s" in note
    assert f"their mean is {fmean(baseline_ms):.2f} ms" in note


@pytest.mark.parametrize(
    ("baseline_ms", "options"),
    [
        pytest.param([40, 1340, 40, 40, 40] * 2, {}, id="twice"),
        pytest.param(STALLED, {"cpu_ms": [60, 1360, 60, 60, 60]}, id="in the window too"),
        pytest.param(STALLED, {"cpu_ms": [60, 360, 60, 60, 60]}, id="shorter in the window"),
        pytest.param(STALLED, {"cpu_ms": [5] * 5, "gpu_ms": [40, 40, 40, 40, 1340]}, id="on the window's GPU"),
        pytest.param(STALLED, {"earlier_ms": [30_000, 1100, 41]}, id="in an earlier step too"),
        pytest.param(STALLED, {"fetches_ms": [1300] + [0] * 8}, id="a round of the loader's workers"),
        pytest.param([40, 75] + [40] * 8, {}, id="under twice a step"),
        pytest.param([2, 15] + [2] * 8, {"cpu_ms": [3] * 5, "gpu_ms": [1] * 5}, id="brief"),
        pytest.param([40, 1340, 40], {}, id="too few steps"),
    ],
)
def test_other_slow_steps_are_part_of_the_step_time(baseline_ms, options):
    summary = window(baseline_ms, **options)
    assert summary.unprofiled.step_ms == pytest.approx(fmean(baseline_ms))
    assert not [note for note in summary.notes if "leaves out a stall" in note]
