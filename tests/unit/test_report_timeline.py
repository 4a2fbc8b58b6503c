"""Which step the timeline shows, and what it holds."""

import json
from collections import Counter
from pathlib import Path

import pytest
from support import DATA
from traces import FILL, GEMM, analyse, copy, kernel, own, span

from stepsight import StepsightError, Summary, summarize
from stepsight.analysis import analyse_with_scope
from stepsight.analysis.timeline import timeline_of
from stepsight.readers import read

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"


def spans(timeline, name, group="GPU 0"):
    """Each span's start and end in ms, and its label."""
    (lane,) = (lane for lane in timeline.lanes if (lane.group, lane.name) == (group, name))
    columns = zip(lane.start_ns, lane.length_ns, lane.label, strict=True)
    return [(start / 1e6, (start + length) / 1e6, timeline.labels[label]) for start, length, label in columns]


def named(timeline, name, group="GPU 0"):
    return [(start, end, label.name) for start, end, label in spans(timeline, name, group)]


def test_the_median_step_is_drawn_with_each_kind_of_work():
    timeline = analyse(
        own("step", 0, 30, 0) + kernel(1, 1, 29),
        own("step", 30, 40, 1) + own("forward", 31, 35),
        copy(30, 30, 31) + kernel(32, 32, 36, GEMM) + kernel(33, 34, 37, "triton_fused") + kernel(36, 37, 39, NCCL),
        own("step", 40, 45, 2) + kernel(41, 41, 44),
    ).timeline
    assert (timeline.of, timeline.number, timeline.length_ms, timeline.host_shift_ms) == ("step", 1, 10, 0)
    assert named(timeline, "phases", "CPU") == [(1, 5, "forward")]
    assert named(timeline, "phases") == [(2, 7, "forward")]
    assert [(a, b, label.kind) for a, b, label in spans(timeline, "kernels")] == [(2, 6, "tensor"), (4, 7, "unknown")]
    assert next(lane.row for lane in timeline.lanes if lane.name == "kernels") == [0, 1]
    assert named(timeline, "communication") == [(7, 9, "ncclDevKernel_AllReduce_Sum_f32_RING_LL")]
    assert named(timeline, "copies") == [(0, 1, "CPU to GPU, pinned")]
    assert named(timeline, "idle") == [(1, 2, "idle"), (9, 10, "idle")]


def test_a_host_that_runs_steps_ahead_is_moved_above_its_work():
    steps = [own("step", n, n + 1, n) + kernel(n, 10 * n, 10 * n + 10) for n in range(5)]
    timeline = analyse(*steps).timeline
    assert (timeline.number, timeline.length_ms, timeline.host_shift_ms) == (2, 10, 18)
    assert named(timeline, "step", "CPU") == [(0, 1, "step 2")]
    assert [(a, b, label.foreign) for a, b, label in spans(timeline, "kernels")] == [(0, 10, False)]


def test_a_host_that_waits_for_the_step_before_is_not_moved():
    steps = [own("step", at, at + 10, at) + kernel(at + 8, at + 8, at + 18) for at in range(0, 50, 10)]
    timeline = analyse(*steps).timeline
    assert timeline.host_shift_ms == 0
    assert [(a, b, label.foreign) for a, b, label in spans(timeline, "kernels")] == [(0, 8, True), (8, 18, False)]


def test_a_last_step_that_launched_nothing_is_not_typical():
    steps = span("ProfilerStep#4", 0, 10) + span("ProfilerStep#5", 10, 11)
    assert analyse(steps, kernel(1, 1, 9)).timeline.number == 4


def test_each_process_and_gpu_has_its_lanes():
    analyse(own("step", 0, 10, 0), kernel(1, 1, 5, device=0), own("step", 1, 11, 0), kernel(2, 2, 12, device=1))
    capture = read(Path("trace.json"))
    for rows in (capture.ranges, capture.kernels, capture.launches):  # A torch trace is of one process.
        rows["process"] = [0, 1]
    summary, scope = analyse_with_scope(capture, "trace.json")
    timeline = timeline_of(capture, scope, summary)
    assert list(dict.fromkeys(lane.group for lane in timeline.lanes)) == ["Process 1", "Process 2", "GPU 0", "GPU 1"]
    assert [(a, b, label.foreign) for a, b, label in spans(timeline, "kernels", "GPU 1")] == [(2, 12, False)]


def test_without_a_gpu_there_are_host_lanes_and_without_steps_everything_is_drawn():
    assert {lane.group for lane in analyse(own("step", 0, 2, 0), own("data", 0, 1)).timeline.lanes} == {"CPU"}
    timeline = analyse(kernel(0, 0, 1), kernel(3, 3, 4)).timeline
    assert (timeline.of, named(timeline, "idle")) == ("capture", [(1, 3, "idle")])


def test_merging_keeps_each_kinds_time_and_count(monkeypatch):
    monkeypatch.setattr("stepsight.analysis.timeline.MAX_SPANS", 60)
    short = [kernel(n, n, n + 0.25, GEMM) + kernel(n, n + 0.25, n + 0.75, FILL) for n in range(500)]
    timeline = analyse(*short, kernel(500, 500, 700, "long_one")).timeline
    assert sum(len(lane.row) for lane in timeline.lanes) <= 60
    assert "are merged" in timeline.notes[0]
    times = Counter()
    for start, end, label in spans(timeline, "kernels") + spans(timeline, "idle"):
        times[label.kind] += end - start
    assert times == pytest.approx({"tensor": 125, "other": 250, "idle": 125, "unknown": 200})
    assert (sum(timeline.lanes[0].count), set(timeline.lanes[0].row)) == (1001, {0})
    assert named(timeline, "kernels")[-1] == (500, 700, "long_one")


def test_a_call_owns_only_its_own_kernels():
    timeline = summarize(DATA / "calls-loop.sqlite.xz").timeline
    foreign = Counter(label.foreign for *_, label in spans(timeline, "kernels"))
    assert (timeline.of, foreign[False], foreign[True] > 0) == ("call", 7, True)
    assert [name for *_, name in named(timeline, "phases", "CPU")] == ["prefill", "decode"]


def test_a_real_step_is_whole_and_is_stored_on_one_line(tmp_path):
    summary = summarize(DATA / "gpt-graph-opaque.sqlite.xz")
    drawn = [(end - start, label) for start, end, label in spans(summary.timeline, "kernels") if not label.foreign]
    graphs = sum(time for time, label in drawn if "graph" in label.name)
    assert graphs == pytest.approx(summary.per_step(summary.gpu.graph_ms), rel=0.02)
    stored, _ = summary.save(tmp_path)
    assert Summary.load(stored) == summary
    assert json.loads(stored.read_text()) == summary.to_dict()
    assert sum("start_ns" in line for line in stored.read_text().splitlines()) == 1
    stored.write_text(stored.read_text().replace('"label":[0', '"label":[999'))
    with pytest.raises(StepsightError, match="damaged"):
        summarize(stored)
