"""Where the window starts when the GPU still has work from before. Times are in ms."""

import json
from pathlib import Path

import pytest
from support import DATA
from traces import GEMM, NCCL, analyse, call, copy, gains, kernel, own, span

from stepsight import compare, markers, summarize

CASES = DATA / "cases"


def job(backlog, host_ms=10, sync=False, first=0, seen=True):
    """Three steps that take the GPU 10 ms each, behind `backlog` ms of earlier work."""
    events = kernel(first - 1, first, first + backlog, GEMM) if backlog and seen else []
    start = first
    for number in range(3):
        begun = first + backlog + 10 * number
        end = begun + 10 if sync else start + host_ms
        events += own("step", start, end, first + number)
        events += own("forward", start, start + 1) + own("backward", start + 1, end)
        events += kernel(start, begun, begun + 4, GEMM) + kernel(start + 1.5, begun + 4, begun + 10, NCCL)
        if sync:
            events += call("cudaStreamSynchronize", start + 2, end)
        start = end
    return events


def test_a_backlog_gives_what_its_control_does():
    behind, control = (summarize(CASES / f"{name}.json.xz") for name in ("backlog", "backlog-control"))
    for summary in behind, control:
        assert (summary.steps.mean_ms, summary.spread.step_ms) == (10, [10] * 3)
        assert summary.timeline.length_ms == pytest.approx(10, rel=0.02)
        assert summary.breakdown.communication_ms == pytest.approx(18, rel=0.01)
        assert gains(summary) == {"exposed-communication": 6}
        assert summary.ranks.rows[0].laps.step_ms == [10] * 3
    assert compare(control, behind, fail_if_slower=1).gate.passed


@pytest.mark.parametrize("seen", [True, False], ids=["recorded", "not-recorded"])
@pytest.mark.parametrize("host", [{"host_ms": 2}, {"host_ms": 10}, {"sync": True}], ids=["fast", "in-step", "waits"])
@pytest.mark.parametrize("backlog", [3, 45])
def test_no_figure_depends_on_the_backlog(backlog, host, seen):
    def figures(events):
        summary = analyse(events, top={"distributedInfo": {"rank": 0, "world_size": 2}})
        found = summary.to_dict()
        return {
            key: found[key] for key in ("window_ms", "steps", "phases", "gpu", "breakdown", "spread", "findings")
        } | {
            "rank": found["ranks"]["rows"],
            "timeline": (summary.timeline.number, summary.timeline.length_ms),
        }

    assert figures(job(backlog, seen=seen, **host)) == figures(job(0, **host))


def test_a_wait_for_the_backlog_is_no_time_of_the_steps():
    events = job(45, sync=True)
    for step_end in (55, 65, 75):
        events += [each for _ in range(5) for each in call("cudaStreamSynchronize", step_end - 0.001, step_end - 0.001)]
    sync = next(each for each in analyse(events).findings if each.id == "host-sync")
    assert (sync.evidence["syncs"], sync.evidence["waited_ms"]) == (18, 24)


def test_a_backlog_that_was_not_recorded_is_noted():
    assert any("waited 45.0 ms" in note for note in analyse(job(45, seen=False)).notes)


def test_a_wait_that_every_step_has_is_part_of_the_steps():
    events = [span("step", t, t + 10) + kernel(t, t + 4, t + 10) for t in (0, 10, 20)]
    assert analyse(*events).steps.mean_ms == 10


def test_a_slow_first_launch_is_part_of_the_steps():
    work, launch = kernel(0, 6, 10)
    steps = span("step", 0, 10) + span("step", 10, 14)
    assert analyse(steps, [work, {**launch, "dur": 6e3}], kernel(10, 10, 14)).window_ms == 14


def test_work_that_validation_left_behind_is_part_of_the_pause():
    summary = analyse(job(0), own(markers.PAUSE, 31), job(45, host_ms=2, first=100))
    assert (summary.steps.mean_ms, summary.steps.paused_ms, summary.spread.step_ms) == (10, 115, [10] * 6)
    assert summary.timeline.length_ms == 10
    assert summary.phases["forward"].host_ms == 6


@pytest.mark.parametrize("beside", [{"end": 500}, {"end": 25}, {"end": 8, "device": 1}])
def test_work_that_runs_beside_the_steps_is_no_backlog(beside):
    assert analyse(kernel(-2, -1, **beside), job(0)).window_ms == 30


def test_a_copy_that_overtakes_the_backlog_costs_the_window_nothing():
    earlier = kernel(-2, -1, 1) + kernel(-1, 19, 20)
    summary = analyse(earlier, span("step", 0, 1), copy(0, 1, 19), kernel(0.5, 20, 22))
    assert (summary.window_ms, summary.copies.h2d.ms, summary.copies.overhead_pct) == (2, 18, 0)


def test_one_ranks_backlog_makes_no_straggler():
    files = [Path(f"rank{rank}.json") for rank in range(2)]
    for file, backlog in zip(files, (45, 0), strict=True):
        file.write_text(json.dumps(job(backlog)))
    ranks = summarize(*files).ranks
    assert [(row.step_ms, row.work_ms) for row in ranks.rows] == [(10, 4)] * 2
    assert ranks.straggler is None
