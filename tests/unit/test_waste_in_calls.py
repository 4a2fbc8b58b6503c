"""A compiler fuses the kernels of one call, however the calls of a server overlap."""

from call_traces import call, on, runs, window
from traces import ADD, GEMM, analyse, kernel


def launches(thread, name, *starts):
    return [each for start in starts for each in on(thread, kernel(start, start, start + 1, name))]


def fusion_message(*groups):
    findings = analyse(window(0, 2, 9), *groups).findings
    return next((each.message for each in findings if each.id == "unfused-ops"), None)


def test_calls_that_overlap_have_a_chain_each():
    calls = call(0, 0.5, 8) + call(1, 0.5, 8) + runs(7, 0, 0.5, 8) + runs(8, 1, 0.5, 8)
    assert fusion_message(calls, launches(7, ADD, 1), launches(8, ADD, 2)) is None
    other_call = launches(8, GEMM, 2, 4) + launches(8, ADD, 6)
    assert "Fused into 1 kernel per call" in fusion_message(calls, launches(7, ADD, 1, 3, 5), other_call)


def test_a_batching_threads_chain_ends_with_its_batch():
    calls = call(0, 0.5, 4) + call(1, 4.5, 8)
    assert fusion_message(calls, launches(5, ADD, 1, 5)) is None
    assert "Fused into 1 kernel per call" in fusion_message(calls, launches(5, ADD, 1, 2, 5, 6))
