"""Which cause gets the GPU's idle time, and which finding comes first. Times are in ms."""

import pytest
from support import DATA
from traces import GEMM, PAGEABLE, analyse, blocking_copy, call, copy, gains, kernel, own, span, steps

from stepsight import summarize
from stepsight.trackers.scalars import words

CASES = DATA / "cases"


def ids(summary):
    return [finding.id for finding in summary.findings]


def trickle(start, end):
    """Short kernels that keep the GPU 60% busy."""
    return [kernel(start + n / 2, start + n / 2, start + n / 2 + 0.3) for n in range(int(2 * (end - start)))]


@pytest.mark.parametrize(("name", "waiting"), [("queued", "8.0"), ("queued-mid-step", "12.0")])
def test_time_in_which_launched_work_waits_is_not_the_hosts(name, waiting):
    summary = summarize(CASES / f"{name}.json.xz")
    assert summary.findings == []
    assert any(note.startswith(f"For {waiting} ms the GPU shows no work") for note in summary.notes)


def test_the_host_answers_for_a_gap_only_until_it_launches():
    assert gains(steps(10, lambda t: [kernel(t, t, t + 1), kernel(t + 3, t + 9, t + 10)])) == {"launch-bound": 2}


def test_the_host_answers_for_a_launch_call_that_takes_long():
    def body(t):
        work, launch = kernel(t + 3, t + 9, t + 10)
        return [kernel(t, t, t + 1), [work, {**launch, "dur": 5e3}]]

    assert gains(steps(10, body)) == {"launch-bound": 7}


def test_work_that_waits_on_another_stream_clears_the_host():
    def body(t):
        return [kernel(t, t, t + 1), kernel(t + 0.5, t + 9, t + 10), kernel(t + 5, t + 5, t + 6, stream=9)]

    assert steps(10, body).findings == []


def test_a_loader_is_not_blamed_while_launched_work_waits():
    def body(t):
        return [kernel(t, t, t + 1), kernel(t + 2, t + 9, t + 10), own("data", t + 2.1, t + 9)]

    assert gains(steps(10, body)) == {"launch-bound": 1}


def test_waiting_work_leaves_the_baseline_no_room_to_blame_the_host():
    def body(t):
        return [kernel(t, t, t + 1), kernel(t + 0.5, t + 5, t + 10)]

    assert gains(steps(13, body, baseline_ms=11)) == {"launch-bound": 1}


def test_the_host_is_not_blamed_while_a_hidden_graph_runs():
    def body(t):
        graph = call("cudaGraphLaunch", t + 0.5, t + 0.6)
        return [kernel(t, t, t + 1), graph, call("cudaDeviceSynchronize", t + 20, t + 28)]

    assert gains(steps(30, body)) == {"opaque-graphs": 0, "launch-bound": 2}


def test_graphs_that_hide_the_step_come_first():
    assert ids(summarize(CASES / "graph-hidden.json.xz"))[0] == "opaque-graphs"
    summary = summarize(DATA / "gpt-graph-opaque.sqlite.xz")
    assert ids(summary) == ["opaque-graphs", "exposed-copy"]
    said = words(summary, "s")
    assert said["s/top_finding"] == "opaque-graphs"
    assert said["s/verdict"].startswith("CUDA graphs hide their kernels")


def test_a_large_stall_comes_before_hidden_graphs():
    def body(t):
        graph = call("cudaGraphLaunch", t + 10.5, t + 10.6) + call("cudaDeviceSynchronize", t + 11, t + 30)
        return [own("data", t, t + 10), kernel(t + 10, t + 10, t + 11), graph]

    assert ids(steps(30, body)) == ["input-stall", "opaque-graphs"]


def test_a_kernel_at_time_0_does_not_stretch_the_window():
    summary = summarize(CASES / "ts-zero-nosteps.json.xz")
    assert (summary.window_ms, round(summary.gpu.busy_pct, 1)) == (2.01, 99.5)


def test_weights_are_not_taken_for_batches():
    summary = summarize(CASES / "weights-upload.json.xz")
    assert [finding.title for finding in summary.findings] == ["A one-time upload uses pageable memory"]
    assert "DataLoader" not in summary.to_html()


@pytest.mark.parametrize("kind", [PAGEABLE, "HtoD (Pinned -> Device)"])
def test_weights_that_are_read_and_cast_one_by_one_are_still_one_upload(kind):
    load = [blocking_copy(t, t, t + 4, kind, 10**8) + kernel(t + 4, t + 4, t + 4.1) for t in range(0, 100, 10)]
    run = [blocking_copy(t, t, t + 0.1, kind, 10**6) + kernel(t + 0.1, t + 0.1, t + 20) for t in range(100, 200, 20)]
    summary = analyse(*load, *run)
    assert sum("one-time upload" in finding.title for finding in summary.findings) == 1
    assert not any("DataLoader" in finding.fix for finding in summary.findings)


@pytest.mark.parametrize(("count", "whole"), [(1, False), (2, False), (2, True)])
def test_batches_are_told_to_be_pinned(count, whole):
    def body(t):
        return [blocking_copy(t, t, t + 5, PAGEABLE, 10**8), kernel(t + 5, t + 5, t + 20, GEMM)]

    assert "DataLoader(pin_memory=True)" in steps(20, body, count=count, whole=whole).findings[0].fix


def test_a_loader_is_found_with_no_steps_and_no_data_phase():
    first = summarize(DATA / "gpt-slowdata.sqlite.xz", whole=True).findings[0]
    assert (first.id, first.lost_ms) == ("input-stall", pytest.approx(3 * 30, rel=0.03))


@pytest.mark.parametrize("marked", [True, False])
def test_idle_time_that_may_be_the_profilers_does_not_outrank_a_loader(marked):
    groups = []
    for t in range(0, 520, 130):
        groups += [span("data", t, t + 30) * marked, copy(t + 30, t + 30, t + 30.1), *trickle(t + 30, t + 130)]
    loader, launches = analyse(*groups).findings
    assert (loader.id, launches.id) == ("input-stall", "launch-bound")
    assert launches.lost_ms < loader.lost_ms < launches.evidence["at_most_ms"]
    assert "and may reach" in launches.message


def test_a_baseline_or_too_much_idle_time_rules_the_profiler_out():
    def body(t):
        return [own("data", t, t + 3), *trickle(t + 3, t + 20)]

    def sparse(t):
        return [own("data", t, t + 3), *(kernel(t + n, t + n, t + n + 0.1) for n in range(3, 20))]

    assert ids(steps(20, body)) == ["input-stall", "launch-bound"]
    assert ids(steps(20, body, baseline_ms=20)) == ids(steps(20, sparse)) == ["launch-bound", "input-stall"]
