"""Records to which the profiler gave no time are left out, and change nothing else."""

import json
from pathlib import Path

import pytest
from exports import CALLS, KERNELS, changed, figures
from traces import GEMM, analyse, call, copy, event, kernel, span

from stepsight import summarize

EPOCH_US = 1_700_000_000 * 10**6
NOTE = "The profiler gave no time to 1 of its records, so they are left out."


def at_epoch(*groups):
    return [{**each, "ts": each["ts"] + EPOCH_US} for group in groups for each in group]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "unset",
    [
        kernel(None, 0, 0),
        kernel(None, 0, EPOCH_US / 1e3 + 5),
        kernel(None, -EPOCH_US / 1e3, -EPOCH_US / 1e3),
        copy(None, 0, 0),
        call("cudaLaunchKernel", 0, 0),
        span("step", 0, EPOCH_US / 1e3 + 5),
        [event("cpu_op", "aten::mm", 0, 0)],
    ],
    ids=["kernel", "only-its-start", "less-the-base-time", "copy", "call", "range", "operator"],
)
def test_in_a_trace(unset, whole):
    job = at_epoch(span("step", 0, 10), kernel(0.001, 0.011, 4.003, GEMM), kernel(1, 4.007, 10.001, GEMM))
    found, expected = analyse(job, unset, whole=whole).to_dict(), analyse(job, whole=whole).to_dict()
    found["notes"].remove(NOTE)
    assert found == expected
    assert found["window_ms"] == (10 if whole else 10.001)


def test_a_trace_that_was_shifted_to_begin_at_0_keeps_its_first_records():
    summary = analyse(kernel(0, 0, 10), kernel(2000, 2000, 2010))
    assert (summary.gpu.kernel_count, summary.window_ms) == (2, 2010)


def test_a_launch_whose_kernel_has_no_time_is_noted():
    kernel_at_0, launch = kernel(1, 0, 0)
    events = [*at_epoch(kernel(0, 1, 2), [launch]), kernel_at_0]
    Path("lost.json").write_text(json.dumps(events))
    assert any(note.startswith("1 launches have no kernel") for note in summarize("lost.json").notes)


@pytest.mark.parametrize("table", [KERNELS, CALLS, "CUPTI_ACTIVITY_KIND_MEMCPY"])
@pytest.mark.parametrize("times", ["start = 0, end = 0", "start = 0", f"start = {-EPOCH_US * 1000}"])
def test_in_an_export(table, times):
    name = "gpt-graph-opaque.sqlite"
    found = figures(changed(f"update {table} set {times} where rowid = 1", name))
    found["notes"].remove(NOTE)
    assert found == figures(changed(f"delete from {table} where rowid = 1", name))


def test_in_an_export_whose_times_count_from_1970():
    name, epoch = "gpt-graph-opaque.sqlite", EPOCH_US * 1000
    timed = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "RUNTIME", "MEMCPY", "MEMSET", "GRAPH_TRACE")]
    shift = ";".join(f"update {each} set start = start + {epoch}, end = end + {epoch}" for each in timed)
    found = summarize(changed(f"{shift}; update {KERNELS} set start = 0, end = 0 where rowid = 1", name), whole=True)
    expected = summarize(changed(f"delete from {KERNELS} where rowid = 1", name), whole=True)
    assert (found.window_ms, found.gpu) == (expected.window_ms, expected.gpu)
