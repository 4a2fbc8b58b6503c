"""Findings on traces whose losses are known."""

import time

import pytest
from traces import (
    ALIGN1,
    FILL,
    GEMM,
    NCCL,
    PAGEABLE,
    READ,
    SGEMM,
    analyse,
    blocking_copy,
    call,
    copy,
    event,
    kernel,
    own,
    steps,
)

from stepsight import markers
from stepsight.analysis.findings import add_findings
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.findings.waste.slow_products import kind_of
from stepsight.capture.line_sampler import LineSampler
from stepsight.summary import Summary
from stepsight.summary.figures import Gpu, Kernel, Source, Steps


def lost(summary):
    return {finding.id: pytest.approx(summary.per_step(finding.lost_ms), abs=0.05) for finding in summary.findings}


def test_a_busy_gpu_has_no_findings_but_is_not_healthy_for_that():
    summary = steps(10, lambda t: [kernel(t, t, t + 9.9, GEMM)])
    assert summary.findings == []
    assert "healthy" not in repr(summary) and "Nothing worth fixing" in repr(summary)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gap_is_the_gpus_own_if_any_work_that_ends_it_was_queued(order):
    def body(t):
        together = [kernel(t + 0.1, t + 6, t + 9.9, GEMM), kernel(t + 5.99, t + 6, t + 9.9, GEMM, stream=9)]
        return [kernel(t, t, t + 1, GEMM), *together[::order]]

    assert "launch-bound" not in lost(steps(10, body))


def trickle(t):
    return [kernel(t + n / 2, t + n / 2, t + n / 2 + 0.2) for n in range(20)]


@pytest.mark.parametrize(
    ("baseline_ms", "expected", "words"),
    [
        (None, 6, "which was not measured"),
        (10, 6, "of 200.0 µs"),
        (7, 3, "profiler overhead of 3.00 ms"),
        (12, 6, "20 kernels"),
    ],
)
def test_the_profilers_own_slowdown_is_not_the_users(baseline_ms, expected, words):
    summary = steps(10, trickle, baseline_ms=baseline_ms)
    assert lost(summary) == {"launch-bound": expected}
    assert words in summary.findings[0].message


def test_idle_time_that_is_all_the_profilers_is_silent():
    assert steps(10, trickle, baseline_ms=4.1).findings == []


def test_a_loader_that_the_gpu_hides_is_not_blamed_for_the_windows_first_step():
    def body(t):  # The GPU takes 20 ms a step, and runs ever further behind.
        return [own("data", t, t + 8), kernel(t + 8, 8 + 2 * t, 28 + 2 * t, GEMM)]

    assert steps(10, body).findings == []


def test_only_the_part_of_a_fetch_in_which_the_gpu_is_idle_is_lost():
    summary = steps(30, lambda t: [own("data", t, t + 29), kernel(t + 29, t + 29, t + 41, GEMM)])
    assert lost(summary) == {"input-stall": 18}


def test_a_sync_costs_the_idle_time_after_it_but_no_more_than_the_wait():
    def waiting(wait):
        def body(t):
            done = t + 8 + wait
            return [
                *(kernel(t + n / 2, t + n / 2, t + n / 2 + 0.125) for n in range(16)),
                kernel(t + 8, t + 8, done, GEMM),
                blocking_copy(t + 8, done, done, READ, 4),
            ]

        return steps(8 + wait, body)

    assert lost(waiting(20)) == {"host-sync": 6}
    assert lost(summary := waiting(2)) == {"launch-bound": 4, "host-sync": 2}
    assert "1 time per step, mostly for reading a value" in summary.findings[1].message


@pytest.mark.parametrize(("syncs", "shown"), [(4, False), (5, True)])
def test_many_syncs_are_shown_however_little_they_cost(syncs, shown):
    def body(t):
        return [
            kernel(t, t, t + 99.9, GEMM),
            *(call("cudaStreamSynchronize", t + n, t + n + 0.01) for n in range(syncs)),
        ]

    assert [finding.id for finding in steps(100, body).findings] == ["host-sync"] * shown


def test_a_thread_that_launches_nothing_does_not_sync_the_step():
    def body(t):
        return [*trickle(t), [{**call("cudaEventSynchronize", t, t + 9)[0], "tid": 77}]]

    assert lost(steps(10, body)) == {"launch-bound": 6}


def test_small_pageable_copies_are_syncs_and_large_ones_are_copies():
    def copying(size):
        return steps(20, lambda t: [blocking_copy(t, t, t + 5, PAGEABLE, size), kernel(t + 5, t + 5, t + 20, GEMM)])

    assert lost(copying(10**8)) == {"pageable-copy": 5}
    assert "pageable-copy" not in lost(copying(8))


def test_only_unhidden_copies_and_communication_count():
    def body(t):
        work = [copy(t, t, t + 4), kernel(t, t + 1, t + 14, GEMM), kernel(t, t + 10, t + 20, NCCL)]
        return [*work, call("cudaEventSynchronize", t + 1, t + 20)]

    assert lost(steps(20, body)) == {"exposed-communication": 6, "exposed-copy": 1}


def test_a_gain_is_the_mean_over_the_gpus_and_a_sum_is_called_one():
    def body(t):
        return [
            *(copy(t, t, t + 4, device=n) for n in (0, 1)),
            *(kernel(t, t + 4, t + 20, GEMM, device=n) for n in (0, 1)),
            call("cudaEventSynchronize", t + 1, t + 20),
        ]

    assert lost(summary := steps(20, body)) == {"exposed-copy": 4}
    assert "8.00 ms per step, summed over 2 GPUs" in summary.findings[0].message


def test_faster_kernels_win_nothing_while_the_host_is_the_limit():
    def body(t):
        return [kernel(t + n / 2, t + n / 2, t + n / 2 + 0.3, SGEMM) for n in range(20)]

    summary = steps(10, body, baseline_ms=10)
    assert lost(summary) == {"launch-bound": 4, "fp32-matmul": 0.2}
    assert "the CPU keeps up, this fix is worth 4.80 ms per step" in summary.findings[1].message


@pytest.mark.parametrize(
    ("gpu", "major", "minor", "fix"),
    [
        ("NVIDIA A100", 0, 0, "bf16-mixed"),
        ("Tesla T4", 0, 0, '"16-mixed'),
        ("Tesla P100-PCIE", 0, 0, None),
        ("NVIDIA RTX 2000 Ada Generation", 8, 9, "bf16-mixed"),
        ("NVIDIA Graphics Device", 7, 5, '"16-mixed'),
        ("Xavier", 7, 2, '"16-mixed'),
        ("NVIDIA GeForce GTX 1660", 7, 5, None),
        ("Quadro GP100", 6, 0, None),
    ],
)
def test_the_precision_advised_is_one_that_the_gpu_has(gpu, major, minor, fix):
    device = {"id": 0, "name": gpu, "computeMajor": major, "computeMinor": minor}
    summary = analyse(kernel(0, 0, 10, SGEMM), top={"deviceProperties": [device]})
    assert [fix in finding.fix for finding in summary.findings] == [True] * bool(fix)


def row(name, ms=1, tensor_core=False, **counters):
    return Kernel(name, name, 1, ms, tensor_core, None, None, None, counters.pop("possible", 100), **counters)


@pytest.mark.parametrize(
    ("name", "tensor_core", "kind"),
    [
        (SGEMM, False, "fp32"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x128_8x4_nn_align1>(T1::Params)", False, "fp32"),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchw_g1_ffma_aligna4_execute_kernel", False, "fp32"),
        ("void cudnn::cnn::wgrad_alg0_engine<float, 128, 5>(int)", False, "fp32"),
        ("volta_fp16_sgemm_fp16_128x32_nn", False, "misaligned"),
        (ALIGN1, True, "misaligned"),
        (ALIGN1.replace("align1", "align4"), True, "misaligned"),
        (ALIGN1.replace("align1", "align8"), True, None),
        ("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x64_16x6_nn_align1>(Params)", True, "misaligned"),
        ("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x64_16x6_nn_align4>(Params)", True, None),
        ("void cutlass::Kernel2<cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1>(T1::Params)", True, None),
        ("void cutlass::Kernel2<cutlass_80_tensorop_c1688gemm_64x64_16x4_nt_align1>(T1::Params)", True, None),
        ("volta_sgemm_int8_128x128_nt", False, None),
        ("maxwell_scudnn_int8_128x64_relu_small_nn_v1", False, None),
        ("volta_dgemm_128x64_nn", False, None),
        ("void gemv2T_kernel_val<int, int, float, float>(float)", False, None),
        (FILL, False, None),
    ],
)
def test_which_kernels_are_slow_products(name, tensor_core, kind):
    assert kind_of(row(name, tensor_core=tensor_core)) == (kind and f"{kind}-matmul")


def test_the_operator_and_the_size_to_pad_are_named():
    def product(external, start, end, dims):
        inputs = {"External id": external, "Input Dims": [*dims, []], "Input type": ["c10::BFloat16"] * 3}
        launch = kernel(start, start, end, ALIGN1, **{"External id": external})
        return [event("cpu_op", "aten::mm", start, start, **inputs), *launch]

    (finding,) = analyse(product(1, 0, 2, [[8, 7], [7, 8]]), product(2, 2, 9, [[512, 768], [768, 50257]])).findings
    assert "`aten::mm` on `bfloat16 [512, 768], [768, 50257]`" in finding.message
    assert "50257 to 50304" in finding.fix


def test_the_line_that_waits_is_named():
    def read_loss():
        time.sleep(0.1)

    seen = []
    sampler = LineSampler(lambda line, late_ns: seen.append(line))
    read_loss()
    sampler.stop()
    sites = {"lines": seen, "times": [index * 10**6 for index in range(len(seen))], "at": list(range(len(seen)))}

    def body(t):
        return [kernel(t, t, t + 50, GEMM), blocking_copy(t, t + 50, t + 50, READ, 4), own(markers.CLOCK, 0)]

    summary = steps(60, body, top={"stepsightSites": sites})
    line = f"test_findings.py:{read_loss.__code__.co_firstlineno + 1} in read_loss"
    assert (summary.findings[0].id, summary.findings[0].evidence["line"]) == ("host-sync", line)


def test_a_wait_for_graph_kernels_that_were_not_traced_is_nobodys_fault():
    def body(t):
        return [
            kernel(t, t, t + 1),
            call("cudaGraphLaunch", t + 0.5, t + 0.6),
            call("cudaDeviceSynchronize", t + 1, t + 30),
        ]

    assert lost(steps(30, body)) == {"opaque-graphs": 0}


def test_counters_give_each_kernel_to_one_finding():
    def measured(name, ms, occupancy, memory, wasted, **more):
        verdict = "latency-bound" if memory < 60 else "memory-bound"
        counters = {"compute_pct": 5, "memory_pct": memory, "achieved_occupancy_pct": occupancy, "verdict": verdict}
        return row(name, ms, ncu_launches=1, excessive_sectors_pct=wasted, **counters, **more)

    rows = [
        measured("empty", 10, 12, 6, 75, possible=12.5, occupancy_limit="registers"),
        measured("strided", 20, 90, 80, 75),
        measured("fine", 30, 90, 90, 1),
        measured(GEMM, 40, 12, 20, 0, tensor_core=True),
    ]
    figures = {"window_ms": None, "steps": Steps(), "phases": {}, "gpu": Gpu(kernel_ms=100), "kernel_rows": rows}
    summary = Summary(source=Source("ncu", ""), **figures)
    add_findings(Facts(summary))
    found = summary.findings
    assert [(each.id, each.lost_ms) for each in found] == [("uncoalesced-access", 12), ("low-occupancy", 5)]
    assert "registers" in found[1].message


def with_detail(timed, detail):
    """Two steps of 60 ms, and then the detail's. Each argument gives a step's events from its start time."""
    window = [own(markers.window_mark(), -1), own(markers.CLOCK, 0), own(markers.WINDOW_END, 121)]
    ranges = [own("step", start, start + 60, number) for number, start in enumerate((0, 60, 130))]
    return [*window, *ranges, own(markers.DETAIL, 129, 191), *timed(0), *timed(60), *detail(130)]


def test_the_detail_gives_the_timed_kernels_their_operators_by_order_and_its_own_times_count_for_nothing():
    def timed(t):
        return [kernel(t, t, t + 5, ALIGN1), kernel(t + 1, t + 5, t + 60, ALIGN1)]

    def product(external, start, end, dims):
        inputs = {"External id": external, "Input Dims": dims, "Input type": ["c10::BFloat16"] * 2}
        return [event("cpu_op", "aten::mm", start, start, **inputs), *kernel(start, start, end, ALIGN1, **inputs)]

    def detail(t):
        return [product(1, t, t + 50, [[8, 7], [7, 8]]), product(2, t + 50, t + 51, [[512, 768], [768, 50257]])]

    summary = analyse(*with_detail(timed, detail))
    assert (summary.steps.count, summary.gpu.kernel_ms) == (2, 120)
    assert summary.findings[0].evidence["shapes"] == "[512, 768], [768, 50257]"


def test_the_line_that_waits_comes_from_the_detail():
    def body(t):
        return [kernel(t, t, t + 20, GEMM), blocking_copy(t, t + 20, t + 20, READ, 4)]

    times = [ms * 10**6 for ms in range(135, 190, 5)]
    sites = {"lines": ["waits", "works"], "times": times, "at": [int(time > 150e6) for time in times]}
    summary = analyse(*with_detail(body, body), top={"stepsightSites": sites})
    assert [finding.evidence["line"] for finding in summary.findings if finding.id == "host-sync"] == ["waits"]
