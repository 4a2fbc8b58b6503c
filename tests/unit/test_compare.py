"""Comparing two runs: the spread of a window's steps, the verdicts, and the gate."""

import functools
import itertools
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import DATA, PUBLIC, PYTHON, STEPSIGHT, needs_public_files, run, script
from traces import GEMM, analyse, kernel, own, span

from stepsight import StepsightError, Summary, compare, markers, summarize
from stepsight.analysis.noise import Estimate, Sampling, critical_t, judge, median_error_pct
from stepsight.summary import Finding, Kernel, Source, Steps
from stepsight.summary.spread import Spread, kernel_key


@functools.cache
def _summary(name):
    (file,) = DATA.glob(f"{name}.[xg]z")
    return summarize(file).to_json()


def recorded(name):
    """A fresh copy, for the test to edit."""
    return msgspec.json.decode(_summary(name if "." in name else f"gpt-{name}.sqlite"), type=Summary)


def stored(summary, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(summary.to_json())
    return name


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


def timed(mean_ms, baseline_ms, tool="torch"):
    steps = Steps(0, 5, mean_ms, baseline_ms, 100 * (mean_ms / baseline_ms - 1))
    return Summary(source=Source(tool, "file"), window_ms=5 * mean_ms, steps=steps, phases={})


def changed(comparison):
    return {row.name: row for row in comparison.kernels if row.time.verdict != "same"}


@pytest.mark.parametrize("name", ["bf16", "fp32", "pageable", "slowdata", "graph-opaque"])
def test_steps_add_up_to_the_window(name):
    summary = recorded(name)
    assert sum(summary.spread.step_ms) == pytest.approx(summary.window_ms)
    assert summary.spread.step_ms == pytest.approx([summary.steps.mean_ms] * 4, rel=0.1)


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


def test_steps_add_up_however_they_overlap():
    random = np.random.default_rng(0)

    def times(count):
        return sorted(random.integers(0, 30, count).tolist())

    for _ in range(25):
        groups = [span(name, *times(2)) for name in ["step"] * 6 + ["optimizer", "forward"]]
        groups += [kernel(*times(3)) for _ in range(8)]
        owners = random.integers(1, 3, len(groups)).tolist()
        summary = analyse(*([each | {"pid": pid} for each in group] for group, pid in zip(groups, owners, strict=True)))
        assert sum(summary.spread.step_ms) == pytest.approx(summary.window_ms)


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


@pytest.mark.parametrize("counts", [(2, 2), (4, 4), (3, 20), (5, 400)])
def test_false_alarms_are_rare_and_real_changes_are_found(counts):
    random = np.random.default_rng(0)

    def estimate(count, mean):
        sampling, times = Sampling(np.zeros(count, int)), mean * random.lognormal(0, 0.1, count)
        return Estimate(times.mean(), sampling.error_pct(times), sampling.freedom)

    def rate(after):
        found = (judge(estimate(counts[0], 10), estimate(counts[1], after), drift_pct=0) for _ in range(1000))
        return np.mean([change.verdict != "same" for change in found])

    assert rate(10) < 0.075
    assert rate(40) > 0.8 or counts == (2, 2)


def test_false_alarms_are_rare_for_a_median():
    random = np.random.default_rng(0)

    def estimate():
        times = random.lognormal(3, 0.5, 20)
        return Estimate(np.median(times), median_error_pct(times, together=1), 19)

    assert 0.005 < np.mean([judge(estimate(), estimate(), 0).verdict != "same" for _ in range(1000)]) < 0.075


def test_false_alarms_are_rare_in_a_whole_table_of_kernels():
    random, sampling = np.random.default_rng(0), Sampling(np.zeros(5, int))

    def window(slowed=1):
        summary, times = timed(100, 100), random.lognormal(0, 0.15, (60, 5))
        times[0] *= slowed
        summary.kernel_rows = [Kernel(f"k{at}", "k", 5, each.sum(), *[None] * 5) for at, each in enumerate(times)]
        errors = {kernel_key(f"k{at}"): sampling.error_pct(each) for at, each in enumerate(times)}
        summary.spread = Spread(degrees_of_freedom=4, kernel_error_pct=errors)
        return summary

    assert np.mean([bool(changed(compare(window(), window()))) for _ in range(200)]) < 0.075
    assert list(changed(compare(window(), window(slowed=10)))) == ["k0"]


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


def test_ncu_has_no_step_time():
    step = recorded("gpt-bf16-step.ncu-rep")
    assert compare(step, step).basis == "kernel_time"
    for other, caution in ((recorded("bf16"), "each launch alone"), (recorded("gpt-bf16-sections.ncu-rep"), "269")):
        comparison = compare(step, other, fail_if_slower=5)
        assert (comparison.headline, comparison.gate.passed, comparison.unit) == (None, None, "launch")
        assert caution in comparison.cautions[0]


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
    ("before", "after", "basis", "change_pct"),
    [
        (timed(11, 10), timed(22, 20), "step", 100),
        (timed(17, 10), timed(15.2, 15), "unprofiled_step", 50),  # The profiler's cost hid a regression.
        (timed(11, 10, "nsys"), timed(11.5, 10), "unprofiled_step", 0),
        (timed(10, 10), timed(15, 10.1), "step", 50),  # The job slowed down after its baseline was timed.
        (timed(15, 10), timed(12, 10), "step", -20),  # Two windows that share a baseline.
        (timed(10, 10, "nsys"), timed(50, 10.1), "step", 400),
        (timed(10, 30), timed(10, 10), "step", 0),  # The baseline caught the warm-up.
        (timed(10, 10), scaled(timed(10, 10), 2), "step", 100),
    ],
)
def test_the_unprofiled_step_decides_where_the_profilers_cost_differs(before, after, basis, change_pct):
    comparison = compare(before, after)
    assert (comparison.basis, comparison.headline.change_pct) == (basis, change_pct)


def test_findings_are_fixed_new_or_remaining():
    before, after = steps_of([10] * 2), steps_of([10] * 4)
    before.findings = [Finding(id, 8, "", "") for id in ("input-stall", "host-sync")]
    after.findings = [Finding(id, 4, "", "") for id in ("host-sync", "launch-bound")]
    assert {row.id: (row.status, row.before_ms, row.after_ms) for row in compare(before, after).findings} == {
        "input-stall": ("fixed", 4, None),
        "host-sync": ("remaining", 4, 1),
        "launch-bound": ("new", None, 1),
    }
    after.findings = None
    assert compare(before, after).findings is None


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


def test_the_command_writes_its_output_before_the_gate_fails():
    before, after = stored(recorded("bf16"), "w/summary.json"), stored(recorded("slowdata"), "after.json")
    done = run(*STEPSIGHT, "compare", before, after, "--json", "--html", "a.html", "--fail-if-slower", "5", status=1)
    assert json.loads(done.stdout) == compare(before, after, fail_if_slower=5).to_dict()
    assert "Gate failed" in Path("a.html").read_text()
    assert "would overwrite" in run(*STEPSIGHT, "compare", "w", after, "--html", before, status=2).stderr
    stepless = stored(recorded("gpt-bf16.pt.trace.json"), "stepless.json")
    assert "no step time" in run(*STEPSIGHT, "compare", stepless, stepless, "--fail-if-slower=5", status=2).stderr


def test_real_runs_name_the_slowed_phase():
    job = """
        import time, stepsight
        for name, seconds in (("before", 0.005), ("after", 0.2)):
            with stepsight.Profiler(skip=2, count=5, out_dir=name) as profiler:
                for _ in profiler.steps(range(8)):
                    with stepsight.annotate("augment"):
                        time.sleep(seconds)
    """
    run(PYTHON, script(job))
    text = run(*STEPSIGHT, "compare", "before", "after", "--fail-if-slower", "50", status=1).stdout
    assert text.startswith("Slower: ")
    assert [line.split()[-1] for line in text.splitlines() if "augment (host)" in line] == ["slower"]
    assert run(*STEPSIGHT, "compare", "after", "before", "--fail-if-slower", "0").stdout.startswith("Faster: ")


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


@needs_public_files
def test_two_ranks_of_another_job():
    files = sorted((PUBLIC / "kineto").glob("nccl-rank?of128*"))
    comparison = compare(*files)
    assert (comparison.headline.verdict, comparison.headline.spread_known) == ("same", True)
