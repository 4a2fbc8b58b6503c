"""Comparing two runs: the spread of a window's steps, the verdicts, and the gate."""

import functools
import itertools
import shutil

import msgspec
import numpy as np
import pytest
from summaries import changed, recorded, stored
from support import DATA
from traces import GEMM, analyse, kernel, own, span

from stepsight import StepsightError, compare, markers, summarize
from stepsight.analysis.noise import Estimate, critical_t, judge, median_error_pct
from stepsight.summary.figures import Finding


def scaled(summary, factor):
    """As someone would edit it by hand: the headline alone."""
    summary.steps.mean_ms *= factor
    summary.window_ms *= factor
    return summary


def steps_of(times, inside=lambda number, start, end: []):
    edges = np.append(0, np.cumsum(times)).tolist()
    return analyse(
        *(
            span("step", start, end) + inside(number, start, end)
            for number, (start, end) in enumerate(itertools.pairwise(edges))
        )
    )


def test_steps_follow_a_gpu_that_lags_by_several():
    summary = steps_of([1] * 5, lambda number, start, end: kernel(start, 10 * number, 10 * number + 10))
    assert (summary.spread.step_ms, summary.spread.step_error_pct) == ([10] * 5, 0)


def test_a_pause_is_in_no_step():
    steps = [own("step", start, start + 10, number) for number, start in enumerate((0, 10, 500, 510))]
    assert analyse(*steps, own(markers.PAUSE, 21)).spread.step_ms == [10] * 4


def test_a_step_of_several_processes_ends_with_the_last():
    other = [each | {"pid": 2} for start, end in ((0, 12), (12, 19), (19, 33)) for each in span("step", start, end)]
    summary = analyse(span("step", 0, 10), span("step", 10, 20), span("step", 20, 30), other)
    assert sum(summary.spread.step_ms) == summary.window_ms == 33


def test_a_phase_has_the_error_of_its_own_times():
    def inside(number, start, end):
        return span("forward", start, start + 2 + number) + kernel(start + 1, start + 1, start + 4 + 2 * (number % 2))

    spread = steps_of([10] * 4, inside).spread
    host, gpu = ([2, 3, 4, 5], [3, 5, 3, 5])
    for errors, times in ((spread.host_error_pct, host), (spread.gpu_error_pct, gpu)):
        assert errors == {"forward": pytest.approx(100 * np.std(times, ddof=1) / 2 / np.mean(times), abs=1e-3)}
    assert list(spread.kernel_error_pct.values()) == [spread.gpu_error_pct["forward"]]
    assert (spread.copy_error_pct, spread.outside_phases_ms) == ({}, 40 - 14)


def test_a_long_window_has_a_small_spread():
    summary = steps_of([2] * 3000, lambda number, start, end: kernel(start, start, end, f"kernel_{number % 500}"))
    assert len(msgspec.json.encode(summary.spread)) < 6000
    assert summary.spread.step_ms == [2] * 100


@pytest.mark.parametrize("extra", [functools.partial(span, "optimizer"), lambda at, end: kernel(at, at, end, GEMM)])
def test_gradient_accumulation_is_not_noise(extra):
    def accumulating(micro_ms):
        return steps_of(
            [micro_ms, micro_ms + 0.1, micro_ms, micro_ms + 30] * 2,
            lambda number, start, end: kernel(start, start, start + 1) + extra(end - 5, end) * (number % 4 == 3),
        )

    assert compare(accumulating(10), accumulating(12)).headline.verdict == "slower"


def test_part_of_an_accumulation_cycle_is_named():
    def window(count):
        return steps_of([10] * count, lambda number, start, end: span("optimizer", start, end) * (number % 4 == 3))

    assert compare(window(4), window(8)).cautions == []
    assert "1 of 4 steps before, and in 1 of 6 after" in compare(window(4), window(6)).cautions[0]


@pytest.mark.parametrize(
    ("freedom", "tails", "table"), [(1, 0.05, 12.706), (3, 0.05, 3.182), (3, 0.001, 12.924), (120, 0.001, 3.373)]
)
def test_t_matches_the_tables(freedom, tails, table):
    assert critical_t(freedom, tails) == pytest.approx(table, rel=1e-3)


def test_false_alarms_are_rare_for_a_median():
    random = np.random.default_rng(0)

    def estimate():
        times = random.lognormal(3, 0.5, 20)
        return Estimate(np.median(times), median_error_pct(times, together=1), 19)

    assert 0.005 < np.mean([judge(estimate(), estimate(), 0).verdict != "same" for _ in range(1000)]) < 0.075


def test_mixed_precision_replaces_kernels():
    comparison = compare(recorded("fp32"), recorded("bf16"))
    assert (comparison.headline.verdict, comparison.cautions) == ("faster", [])
    assert comparison.headline.change_pct == pytest.approx(-79.5, abs=0.1)
    assert (comparison.kernels[0].status, "sgemm" in comparison.kernels[0].name) == ("gone", True)
    assert {row.status for row in comparison.kernels if "nvjet" in row.name} == {"new"}
    kernel_ms = next(row for row in comparison.figures if row.name == "gpu.kernel_ms")
    assert sum(row.time.change_ms for row in comparison.kernels) == pytest.approx(kernel_ms.after - kernel_ms.before)
    assert sum(row.after - row.before for row in comparison.breakdown) == pytest.approx(comparison.headline.change_ms)


def test_a_slow_loader_changes_no_kernel():
    comparison = compare(recorded("bf16"), recorded("slowdata"))
    assert (comparison.headline.verdict, changed(comparison)) == ("slower", {})
    assert {each.verdict for row in comparison.phases for each in (row.host, row.gpu, row.copy)} == {"same"}
    assert (comparison.outside_phases.verdict, round(comparison.outside_phases.change_ms, -1)) == ("slower", 30)


def test_pinning_changes_the_copies_alone():
    comparison = compare(recorded("pageable"), recorded("pinned"))
    figures = {row.name: (row.before, row.after) for row in comparison.figures}
    assert (figures["copies.h2d.pageable_bytes"], changed(comparison)) == ((320 * 2**20, 0), {})


def test_windows_of_different_lengths_compare_per_step():
    def window(count):
        return steps_of([10] * count, lambda _, start, end: span("forward", start, end) + kernel(start, start, end))

    comparison = compare(window(3), window(7))
    assert comparison.headline.change_ms == comparison.phases[0].gpu.change_ms == 0
    assert [(row.before_count, row.after_count, row.time.after_ms) for row in comparison.kernels] == [(1, 1, 10)]


def test_each_tools_spelling_of_a_kernel_is_the_same_kernel():
    comparison = compare(recorded("bf16"), recorded("gpt-bf16.pt.trace.json"), fail_if_slower=5)
    assert {row.status for row in comparison.kernels} == {"both"}
    assert (comparison.unit, comparison.headline, comparison.gate.passed) == ("launch", None, None)
    assert ["tools differ" in comparison.cautions[0], "no steps" in comparison.cautions[1]] == [True, True]


def test_other_gpus_are_named():
    after = recorded("bf16")
    after.gpu.devices = ["GPU 1"]
    assert compare(recorded("bf16"), after).cautions == []
    after.gpu.devices = ["A100", "A100"]
    assert compare(recorded("bf16"), after).cautions == ["The GPUs differ: NVIDIA H200 before, and 2 x A100 after."]


def test_a_server_is_judged_by_latency_and_not_by_traffic():
    before, quiet = recorded("calls-loop.sqlite"), scaled(recorded("calls-loop.sqlite"), 10)
    assert compare(before, quiet, fail_if_slower=0).gate.passed
    assert np.median(before.spread.step_ms) == pytest.approx(before.serving.latency.p50_ms)
    comparison = compare(before, recorded("calls-batch.pt.trace.json"), fail_if_slower=50)
    assert (comparison.basis, comparison.headline.verdict, comparison.gate.passed) == ("latency", "slower", False)
    per_call = sum(row.time.after_ms for row in comparison.kernels)
    assert per_call == pytest.approx(recorded("calls-batch.pt.trace.json").serving.gpu_ms_per_call, rel=0.02)


@pytest.mark.parametrize(
    ("factor", "limit", "passed"), [(1, 0, True), (1.1, 10, True), (1.1, 9.9, False), (0.5, 0, True), (3, 50, False)]
)
def test_the_gate_goes_by_the_measured_change(factor, limit, passed):
    for make in (lambda: steps_of([5, 30, 8, 17]), lambda: summarize(DATA / "summary-v1.json")):
        assert compare(make(), scaled(make(), factor), fail_if_slower=limit).gate.passed is passed


def test_doubt_is_spoken():
    before, after = steps_of([5, 30, 8, 17]), steps_of([6, 36, 10, 20])
    assert "It is within noise" in compare(before, after, fail_if_slower=10).gate.message
    assert "Noise could hide" in compare(before, after, fail_if_slower=30).gate.message
    assert "No spread is known for after" in repr(compare(before, steps_of([15])))


def test_a_large_row_within_noise_is_still_shown():
    def window(*times):
        return steps_of([50, 50], lambda number, start, end: kernel(start, start, start + times[number], GEMM))

    assert [
        line.split()[-1] for line in repr(compare(window(5, 15), window(20, 40))).splitlines() if "gemm" in line
    ] == ["unclear"]


@pytest.mark.parametrize("mean_ms", [0, -1, float("nan")])
def test_the_gate_does_not_pass_on_nothing(mean_ms):
    after = recorded("bf16")
    after.steps.mean_ms = mean_ms
    assert compare(recorded("bf16"), after, fail_if_slower=5).gate.passed is None


@pytest.mark.parametrize("limit", [-1, float("nan"), float("inf")])
def test_a_limit_is_a_percentage(limit):
    with pytest.raises(StepsightError, match="0 or more"):
        compare("absent", "absent", fail_if_slower=limit)


def test_a_folder_of_windows():
    stored(recorded("bf16"), "out/1/summary.json")
    assert compare("out", "out/1").headline.change_ms == 0
    shutil.copytree("out/1", "out/2")
    with pytest.raises(StepsightError, match=r"2 windows.*\n  out/1\n  out/2"):
        compare("out", "out/1")


def test_options_apply_to_the_captures_beside_a_summary():
    summary = analyse(span("batch 1", 0, 10), span("batch 2", 10, 20), kernel(1, 1, 5), step_range="batch")
    assert compare(stored(summary, "old.json"), "trace.json", step_range="batch").headline.after_ms == 10
    assert compare("trace.json", "trace.json", whole=True).basis == "duration"


def test_any_two_summaries_fit_one_screen():
    names = ["bf16", "fp32", "graph-opaque", "gpt-bf16.pt.trace.json", "calls-loop.sqlite", "calls-batch.pt.trace.json"]
    summaries = [*map(recorded, names), summarize(DATA / "summary-v1.json"), steps_of([1])]
    for before, after in itertools.product(summaries, repeat=2):
        lines = repr(compare(before, after)).splitlines()
        assert len(lines) <= 40
        assert max(map(len, lines)) <= 100


def test_names_stay_text():
    name = '"><img src=//example.invalid>\x1b[2J'
    after = steps_of([10] * 3, lambda _, start, end: span(name, start, end) + kernel(start, start, end, name))
    before = steps_of([10] * 3, lambda _, start, end: kernel(start, start, end))
    before.findings, after.findings, after.gpu.devices = [], [Finding(name, 1, name, f"`{name}`")], [name]
    comparison = compare(before, after)
    assert ("\x1b" in repr(comparison), "?[2J" in repr(comparison)) == (False, True)
    assert ("<img" in comparison.to_html(), "&lt;img" in comparison.to_html()) == (False, True)
