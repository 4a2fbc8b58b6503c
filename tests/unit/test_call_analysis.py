"""Whose work a launch is, when calls overlap. Times are in ms."""

import json

import pytest
from call_traces import call, on, runs, window
from support import unpack
from traces import analyse, copy, kernel, own

from stepsight import StepsightError, markers, summarize


def test_a_trace_whose_cuda_events_stop_early_says_so():
    file = unpack("calls-loop.pt.trace.json")
    trace = json.loads(file.read_text())
    times = sorted(event["ts"] for event in trace["traceEvents"] if event.get("cat") == "kernel")
    traced = [e for e in trace["traceEvents"] if e.get("cat") == "user_annotation" or e["ts"] < times[len(times) // 2]]
    file.write_text(json.dumps(trace | {"traceEvents": traced}))
    assert "stopped tracing CUDA" in summarize(file).notes[0]


@pytest.mark.parametrize("damage", [{"clock": []}, {"ranges": ["1 2"]}, {"ranges": ["a b c d"]}, {"threads": 1}])
def test_a_damaged_log_is_refused(damage):
    file = unpack("calls-loop.pt.trace.json")
    trace = json.loads(file.read_text())
    file.write_text(json.dumps(trace | {markers.LOG_KEY: trace[markers.LOG_KEY] | damage}))
    with pytest.raises(StepsightError, match="calls-loop"):
        summarize(file)


def test_other_calls_work_is_not_counted_but_is_not_idle():
    earlier = call(4, None) + own(markers.BUSY_THREAD, 0, number=7) + on(7, kernel(2, 2, 4) + copy(4, 4, 5))
    later = call(6, 3) + runs(8, 6, 3, 9) + on(8, kernel(5, 5, 8))
    summary = analyse(window(5, 1, 20), earlier, call(5, 1, 11), runs(9, 5, 1, 11), on(9, kernel(9, 9, 10)), later)
    assert (summary.gpu.kernel_count, summary.serving.gpu_ms_per_call, summary.serving.shared_gpu_ms) == (1, 1, 0)
    assert (summary.window_ms, summary.gpu.busy_pct, summary.serving.h2d_bytes_per_call) == (10, 70, 0)
    assert (summary.copies.exposed_ms, summary.copies.overhead_pct) == (0, 10)


def test_shared_work_is_divided_among_the_open_calls():
    calls = call(0, None, 12) + call(1, 1, 11) + call(2, 2, 11) + call(3, 3, 12)
    waits = own("wait", 1, 11, number=1)
    summary = analyse(window(1, 2, 20), calls, waits, on(5, kernel(4, 4, 8) + copy(8, 8, 9) + kernel(11.5, 12, 15)))
    serving = summary.serving
    assert (summary.gpu.kernel_ms, serving.shared_gpu_ms, serving.own_share_pct) == (4, 4, 50)
    assert (serving.gpu_ms_per_call, serving.h2d_bytes_per_call) == (1, 250_000)
    assert (summary.phases["wait"].gpu_ms, serving.phases["wait"].gpu_ms) == (4, 0.5)


def test_latency_and_throughput_of_calls_in_lockstep():
    calls = [call(n, None if n < 4 else n // 4 * 10 - 9, None if n >= 12 else n // 4 * 10 + 1) for n in range(16)]
    serving = analyse(window(4, 8, 21.5), *calls, own(markers.FIRST_CHUNK, 3, number=5)).serving
    assert (serving.latency.p99_ms, serving.first_chunk.p50_ms) == (10, 2)
    assert (serving.calls_per_s, serving.concurrency) == (400, 4)
    assert serving.gpu_ms_per_call is serving.shared_gpu_ms is None


def test_a_window_with_no_finished_call_has_no_latency():
    summary = analyse(window(0, 5, 10), call(0, 1))
    assert (summary.serving.latency.p50_ms, summary.serving.unfinished, summary.window_ms) == (None, 1, 9)
    assert "latency is unknown" in summary.notes[0]
