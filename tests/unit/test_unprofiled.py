"""The job's figures with no profiler."""

import json
from pathlib import Path

import pytest
from summaries import recorded
from support import DATA
from traces import analyse, copy, kernel, own, steps

from stepsight import Summary, markers, summarize
from stepsight.summary.unprofiled import ACTIVITY_OF_KERNELS, Unprofiled


def work(at):
    return [copy(at, at, at + 1), kernel(at, at + 1, at + 8)]


def reopened_without_the_field(summary):
    stored = summary.to_dict()
    del stored["unprofiled"]
    Path("summary.json").write_text(json.dumps(stored))
    return Summary.load("summary.json")


@pytest.mark.parametrize(
    ("baseline_ms", "expected", "note"),
    [
        (10, Unprofiled(10, 80, 10), None),
        (5, Unprofiled(5, 100, 20), "longer than an unprofiled step"),
        (40, Unprofiled(40, 20, 2.5), "may include warm-up"),
        (None, Unprofiled(), "to time an unprofiled step"),
    ],
)
def test_the_windows_gpu_time_is_set_against_the_baseline(baseline_ms, expected, note):
    summary = steps(20, work, baseline_ms=baseline_ms)
    assert (summary.steps.mean_ms, summary.gpu.busy_pct, summary.copies.overhead_pct) == (20, 40, 5)
    assert summary.unprofiled == reopened_without_the_field(summary).unprofiled == expected
    assert [note in each for each in summary.notes if "unprofiled" in each] == ([True] if note else [])


def test_with_no_gpu_there_is_only_the_step():
    assert steps(20, lambda at: [], baseline_ms=10).unprofiled == Unprofiled(step_ms=10)


def test_part_of_a_step_is_not_set_against_the_baseline():
    summary = analyse(own(markers.window_mark(baseline_ms=50), -1), own("step", 0, 9, 0), own(markers.CUT, 8), *work(0))
    assert summary.steps.baseline_ms == 50
    assert summary.unprofiled == reopened_without_the_field(summary).unprofiled == Unprofiled()
    assert any("No whole step was recorded" in note for note in summary.notes)


def test_only_sampled_tensor_activity_is_a_share_of_the_step():
    summary = steps(20, work, baseline_ms=10)
    summary.tensor.active_pct = 15
    assert reopened_without_the_field(summary).unprofiled.tensor_active_pct == 30
    summary.notes.append(ACTIVITY_OF_KERNELS)
    assert reopened_without_the_field(summary).unprofiled == Unprofiled(10, 80, 10, None)


def test_what_has_no_steps_has_no_unprofiled_step():
    summary = steps(20, work, baseline_ms=10, whole=True)
    assert summary.unprofiled == Unprofiled()
    assert any("no unprofiled step" in note for note in summary.notes)


def test_a_server_with_an_unprofiled_latency_does_not_deny_it():
    summary = recorded("calls-loop.sqlite")
    assert (summary.unprofiled, summary.serving.unprofiled_p50_ms > 0) == (Unprofiled(), True)
    assert [note for note in summary.notes if "profiler overhead" in note] == [
        "Only latency is also measured without the profiler. The other figures include profiler overhead."
    ]
    assert "no unprofiled" not in str(summary)


@pytest.mark.parametrize(
    ("name", "step_ms", "busy_pct"),
    [
        ("resnet50.tuned.pt.trace.json", 22.0, 95.3),
        ("wide-tuned.plain.pt.trace.json", 35.36, 97.4),
        ("compare-after.summary.json", 28.97, 72.5),
    ],
)
def test_real_windows(name, step_ms, busy_pct):
    unprofiled = summarize(DATA / f"{name}.xz").unprofiled
    assert (unprofiled.step_ms, unprofiled.gpu_busy_pct) == pytest.approx((step_ms, busy_pct), abs=0.05)
