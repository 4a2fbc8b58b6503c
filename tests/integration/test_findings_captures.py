"""Findings on real captures and jobs, and on many random traces."""

import json
import random
import time

import pytest
from support import DATA, EXAMPLES, PYTHON, run, windows
from traces import ALIGN1, FILL, GEMM, NCCL, PAGEABLE, READ, SGEMM, blocking_copy, copy, kernel, own, steps

import stepsight

EXPECTED = json.loads((DATA / "findings.json").read_text())
WASTE = ("unfused-ops", "unfused-attention", "memory-format")  # Their gains overlap those of other findings.


def check_sound(summary):
    times = [finding.lost_ms for finding in summary.findings if finding.id != "opaque-graphs"]
    assert times == sorted(times, reverse=True)
    assert sum(each.lost_ms for each in summary.findings if each.id not in WASTE) <= summary.window_ms * 1.0001
    if summary.steps.count:
        step_ms = summary.unprofiled.step_ms or summary.steps.mean_ms
        assert 0 <= summary.attainable_step_ms <= max(step_ms - summary.per_step(max(times, default=0)), 0) + 1e-3
    for finding in summary.findings:
        assert finding.lost_ms >= 0.02 * summary.window_ms - 1e-6 or finding.id in ("opaque-graphs", "host-sync")
        assert finding.lost_ms >= 0
        assert any(character.isdigit() for character in finding.message)
        assert "`" in finding.fix or finding.id == "exposed-communication"


@pytest.mark.parametrize("name", EXPECTED)
def test_the_planted_fault_is_found_and_no_other(name):
    summary, expected = stepsight.summarize(next(DATA.glob(f"{name}*"))), EXPECTED[name]
    found = [finding.id for finding in summary.findings]
    planted = [id for id in found if id not in WASTE]  # Each of these jobs would also gain by compiling.
    assert planted[0] == expected.get("top", planted[0])
    assert set(expected.get("present", ())) <= set(found)
    assert not set(expected.get("absent", ())) & set(found)
    check_sound(summary)


def test_a_real_ncu_report_has_findings_alone_and_over_a_timeline():
    report = DATA / "gpt-bf16-sections.ncu-rep.xz"
    assert [finding.id for finding in stepsight.summarize(report).findings] == ["uncoalesced-access"]
    check_sound(stepsight.summarize(DATA / "gpt-bf16.sqlite.xz", report))


def test_a_slow_loader_is_found_with_no_gpu():
    with stepsight.Profiler(skip=2, count=3, trackers=[]) as profiler:
        list(profiler.steps(time.sleep(0.03) for _ in range(6)))
    ((finding,),) = (summary.findings for summary in profiler.summaries)
    assert finding.id == "input-stall"
    assert 80 < finding.lost_ms < profiler.summaries[0].window_ms


def test_the_slow_example_runs():
    done = run(PYTHON, EXAMPLES / "slow_training.py", "--fix", "misaligned-matmul", env={"OMP_NUM_THREADS": "1"})
    assert "input-stall" in [finding["id"] for finding in windows()[0]["findings"]]
    assert "num_workers" in done.stderr


@pytest.mark.parametrize("seed", range(25))
def test_no_time_is_blamed_twice(seed):
    rng = random.Random(seed)

    def body(t):
        groups = [own("data", t, t + rng.uniform(0, 9))] * rng.randrange(2)
        for _ in range(rng.randint(1, 8)):
            launched = t + rng.uniform(0, 19)
            start = launched + rng.choice([0, rng.uniform(0, 5)])
            end, device = start + rng.uniform(0, 6), rng.randrange(1 + seed % 2)
            groups += rng.choice(
                [
                    [kernel(launched, start, end, rng.choice([GEMM, SGEMM, ALIGN1, NCCL, FILL]), device=device)],
                    [copy(launched, start, end, device=device)],
                    [blocking_copy(launched, start, end, rng.choice([READ, PAGEABLE]), rng.choice([4, 10**7]))],
                ]
            )
        return [*groups, kernel(t, t, t + 0.1)]

    baseline_ms = rng.choice([None, rng.uniform(5, 30)])
    summary = steps(20, body, baseline_ms=baseline_ms)
    check_sound(summary)
    assert sum(summary.to_dict()["breakdown"].values()) == pytest.approx(summary.window_ms)
    assert sum(finding.lost_pct for finding in summary.findings) <= 100.01


def test_gaps_in_compiled_code_and_autograd_are_not_called_the_jobs_slow_code():
    top = stepsight.summarize(DATA / "gpt2-compiled.pt.trace.json.xz").findings[0]
    assert (top.id, top.title) == ("launch-bound", "The CPU can't launch kernels fast enough")
    assert "reduce-overhead" in top.fix
    assert "line" not in top.evidence
