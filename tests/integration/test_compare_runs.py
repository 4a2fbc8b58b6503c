"""Comparing real runs, the command, and how often the verdicts err over many random windows."""

import json
from pathlib import Path

import numpy as np
import pytest
from summaries import changed, recorded, stored, timed
from support import PUBLIC, PYTHON, STEPSIGHT, needs_public_files, run, script
from traces import analyse, kernel, span

from stepsight import compare
from stepsight.analysis.noise import Estimate, Sampling, judge
from stepsight.summary.figures import Kernel
from stepsight.summary.spread import Spread, kernel_key


@pytest.mark.parametrize("name", ["bf16", "fp32", "pageable", "slowdata", "graph-opaque"])
def test_steps_add_up_to_the_window(name):
    summary = recorded(name)
    assert sum(summary.spread.step_ms) == pytest.approx(summary.window_ms)
    assert summary.spread.step_ms == pytest.approx([summary.steps.mean_ms] * 4, rel=0.1)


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


def test_ncu_has_no_step_time():
    step = recorded("gpt-bf16-step.ncu-rep")
    assert compare(step, step).basis == "kernel_time"
    for other, caution in ((recorded("bf16"), "each launch alone"), (recorded("gpt-bf16-sections.ncu-rep"), "269")):
        comparison = compare(step, other, fail_if_slower=5)
        assert (comparison.headline, comparison.gate.passed, comparison.unit) == (None, None, "launch")
        assert caution in comparison.cautions[0]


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
    assert [line.split()[-1] for line in text.splitlines() if "augment (CPU)" in line] == ["slower"]
    assert run(*STEPSIGHT, "compare", "after", "before", "--fail-if-slower", "0").stdout.startswith("Faster: ")


@needs_public_files
def test_two_ranks_of_another_job():
    files = sorted((PUBLIC / "kineto").glob("nccl-rank?of128*"))
    comparison = compare(*files)
    assert (comparison.headline.verdict, comparison.headline.spread_known) == ("same", True)
