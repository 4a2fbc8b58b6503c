"""Findings about a busy GPU, on traces whose work is known."""

import itertools

import pytest
from traces import ADD, ALIGN1, GEMM, SGEMM, call, event, gains, kernel, own, steps

from stepsight import markers
from stepsight.analysis import findings
from stepsight.analysis.findings.rule import Rule

H100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0}]}
BF16, FP32 = "c10::BFloat16", "float"
SOFTMAX = "void (anonymous namespace)::softmax_warp_forward<float, float, float, 11, false, false>(float*)"
TF32 = "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32_execute_kernel__5x_cublas"
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>(int)"
CONVOLVE = "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_execute_kernel__5x_cudnn"
FOREACH = "void at::native::multi_tensor_apply_kernel<at::native::{}>(int)"
ADAM = [
    FOREACH.format("TernaryOpScalarFunctor<float, 2>, at::native::LerpFunctor<float>"),
    FOREACH.format("PointwiseOpScalarListFunctor<float, 3>, std::divides<float>"),
    *[FOREACH.format("UnaryOpFunctor<float, 2>, at::native::Sqrt<float>")] * 3,
]
SQUARE, GIB = [8192, 8192], 2**30
_ids = itertools.count(1)


def op(name, shapes, kernel_name, ms, dtype=BF16, **args):
    """An operator that launches one kernel."""
    return name, kernel_name, ms, {"Input Dims": shapes, "Input type": [dtype] * len(shapes), **args}


def job(*operators, around=(), launch_ms=0.01, **facts):
    """Steps that run these one after another. `around` has a range for some: a name, the first, the last, its args."""
    length = sum(max(ms, launch_ms) for _, _, ms, _ in operators)

    def body(t):
        groups, start = [own(markers.facts_mark(markers.JOB, **facts), t)] if facts else [], t
        for index, (name, kernel_name, ms, args) in enumerate(operators):
            called, external = t + index * launch_ms, {"External id": next(_ids)}
            start = max(start, called)
            groups.append([event("cpu_op", name, called, called + 0.005, **args, **external)])
            groups.append(kernel(called + 0.001, start + 0.001, start + ms, kernel_name, **external))
            start += ms
        for name, first, last, args in around:
            groups.append([event("cpu_op", name, t + first * launch_ms - 0.001, t + last * launch_ms + 0.006, **args)])
        # The host has done its part, and waits.
        waiting = t + len(operators) * launch_ms
        return [*groups, call("cudaStreamSynchronize", waiting, t + length)]

    return steps(length, body, baseline_ms=length, top=H100)


def product(kernel_name=GEMM, ms=1.6, dtype=BF16, **args):
    return op("aten::mm", [SQUARE, SQUARE], kernel_name, ms, dtype, **args)  # 1.54 ms at 72% of the peak.


def add(ms=0.2, shape=SQUARE):
    return op("aten::add", [shape, shape], ADD, ms)  # 0.2 ms at 60% of the bandwidth.


def test_a_chain_needs_one_pass_and_a_lone_kernel_gains_nothing():
    assert gains(job(product(), *[add()] * 5, product())) == {"unfused-ops": 0.8}
    assert gains(job(product(), add(), product(), add())) == {}


def test_a_chain_ends_with_its_step():
    assert gains(job(add())) == {}
    assert gains(job(add(), product(), add())) == {}
    summary = job(*[add()] * 5)
    assert gains(summary) == {"unfused-ops": 0.8}
    assert "Fused into 1 kernel per step" in summary.findings[0].message


def test_precision_does_not_carry_over_from_the_step_before():
    assert gains(job(add(), product(SGEMM, 20, FP32))) == {"fp32-matmul": 20 - 1.54}
    softmax = op("aten::_softmax", [[64, 1000]], SOFTMAX, 0.01)
    assert gains(job(softmax, product(SGEMM, 20, FP32), add(1)))["fp32-matmul"] == 20 - 1.54 + 0.5


def test_tensors_of_two_sizes_need_a_kernel_each():
    assert gains(job(product(), add(), add(0.4, [2, *SQUARE]), add(), product())) == {"unfused-ops": 0.2}


@pytest.mark.parametrize(("kernel_name", "id"), [(SGEMM, "fp32-matmul"), (TF32, "tf32-math")])
@pytest.mark.parametrize("ms", [4, 20])
def test_a_precisions_gain_comes_from_the_flops(kernel_name, id, ms):
    assert gains(job(product(kernel_name, ms, FP32))) == {id: ms - 1.54}


def test_one_finding_has_the_gain_of_both_32_bit_kinds():
    summary = job(product(SGEMM, 20, FP32), product(TF32, 4, FP32))
    assert gains(summary) == {"fp32-matmul": 24 - 2 * 1.54}
    assert summary.attainable_step_ms == pytest.approx(2 * 1.54, abs=0.05)


def attention(heads=(64,), tokens=2048, size=64, kernel_name=GEMM, dtype=BF16):
    return [
        op("aten::bmm", [[64, tokens, size], [64, size, tokens]], kernel_name, 1, dtype),
        op("aten::_softmax", [[*heads, tokens, tokens]], SOFTMAX, 3, dtype),
        op("aten::bmm", [[64, tokens, tokens], [64, tokens, size]], kernel_name, 1, dtype),
    ]


def test_written_out_attention_would_take_its_flops_time():
    assert gains(job(*attention(heads=(4, 16))))["unfused-attention"] == 5 - 0.2


def test_a_softmax_with_no_products_around_it_is_no_attention():
    assert "unfused-attention" not in gains(job(product(), attention()[1], product()))


@pytest.mark.parametrize(
    ("shapes", "dtype", "reason"),
    [
        ([[64, 2048, 64]] * 3, BF16, "have 3 dimensions"),
        ([[4, 16, 2048, 64]] * 3, "double", "float64"),
        ([[4, 16, 2048, 64], *[[4, 4, 2048, 64]] * 2, [2048, 2048]], BF16, "as many heads"),
        ([[4, 16, 2048, 50]] * 3, BF16, "50, is not a multiple of 8"),
        ([[4, 16, 2048, 64]] * 3, BF16, "`sdpa_kernel`"),
    ],
)
def test_the_math_path_is_explained_and_autocast_is_not_offered_again(shapes, dtype, reason):
    inputs = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)}
    math_path = ("aten::_scaled_dot_product_attention_math", 1, 3, inputs)
    summary = job(product(), *attention(kernel_name=SGEMM, dtype=FP32), around=[math_path])
    assert reason in summary.findings[0].message
    assert "fp32-matmul" not in gains(summary)


def convolution(image, weight):
    return [op("aten::cudnn_convolution", [image, weight], name, 1) for name in (TO_NHWC, CONVOLVE)]


def test_channels_last_is_offered_where_it_would_end_the_conversions():
    assert gains(job(*convolution([8, 64, 56, 56], [64, 64, 3, 3]))) == {"memory-format": 1}
    assert gains(job(*convolution([8, 3, 224, 224], [768, 3, 16, 16]))) == {}
    in_1d = job(*convolution([8, 64, 1, 999], [64, 64, 1, 3]), around=[("aten::conv1d", 0, 1, {})])
    assert gains(in_1d) == {}


@pytest.mark.parametrize(
    ("id", "slow"),
    [
        ("misaligned-matmul", [op("aten::mm", [SQUARE, [8192, 8191]], ALIGN1, 11.54)]),
        ("memory-format", convolution([8, 64, 56, 56], [64, 64, 3, 3]) * 10),
    ],
)
def test_the_compilers_other_gains_lead_only_where_there_is_much_to_fuse(id, slow):
    assert gains(job(*slow, add())) == {id: 10}
    assert gains(job(*slow, *[add()] * 5)) == {id: 10, "unfused-ops": 0.8}
    assert gains(job(*slow, *[add()] * 21)) == {"unfused-ops": 10 + 4, id: 10}


def test_batch_norm_in_nchw_gains_by_channels_last_and_loses_by_bf16():
    image = [64, 64, 256, 256]
    norm = op("aten::cudnn_batch_norm", [image], "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float>(int)", 3, FP32)
    convolve = op("aten::cudnn_convolution", [image, [64, 64, 1, 1]], CONVOLVE, 1)
    found = gains(job(product(TF32, 4, FP32), convolve, norm))
    assert (found["memory-format"], found["tf32-math"]) == (3 - 1.28, 4 - 1.54 - 1.5)
    flat = op("aten::cudnn_batch_norm", [[64, 64, 65536]], norm[1], 3, FP32)
    assert "memory-format" not in gains(job(convolve, flat))


@pytest.mark.parametrize(("name", "expected"), [("AdamW", {"unfused-optimizer": 5 - 7 / 4}), ("NAdam", {})])
def test_only_an_optimizer_that_has_a_fused_form_is_told_to_fuse(name, expected):
    update = [op("aten::_foreach_mul_", [], kernel_name, 1) for kernel_name in ADAM]
    assert gains(job(product(), *update, around=[(f"Optimizer.step#{name}.step", 1, 5, {})])) == expected


@pytest.mark.parametrize(("headroom_gib", "share"), [(None, 1), (10, 1), (0.17, 0.5), (0.01, 0)])
def test_checkpointing_is_dropped_only_as_far_as_the_memory_allows(headroom_gib, share):
    numbered = {"Sequence number": 7}
    node = ("autograd::engine::evaluate_function: MmBackward0", 1, 2, {})
    facts = {"headroom_bytes": headroom_gib * GIB} if headroom_gib else {}
    summary = job(product(**numbered), product(**numbered), product(), around=[node], **facts)
    assert gains(summary) == ({"recomputation": 1.6 * share} if share else {})
    assert all(each.evidence["activation_bytes"] == GIB / 4 for each in summary.findings)


@pytest.mark.parametrize(("version", "gain"), [("5.17.0", 0.8 - 0.12), ("5.18.0", 0.8), (None, 0.8)])
def test_compiling_an_older_transformers_model_slows_its_causal_attention(version, gain):
    shapes = [[4, 16, 2048, 64]] * 3
    fused = op("aten::_scaled_dot_product_cudnn_attention", shapes, "cudnn_generated_sdpa_sm90_flash_fprop", 0.16)
    sdpa = ("aten::scaled_dot_product_attention", 1, 1, {"Input Dims": shapes, "Concrete Inputs": [*[""] * 5, "True"]})
    summary = job(product(), fused, *[add()] * 5, around=[sdpa], transformers_version=version)
    assert gains(summary) == {"unfused-ops": gain}


def test_a_fix_that_launches_less_wins_idle_time_and_one_that_does_not_wins_none():
    summary = job(product(SGEMM, 0.5, FP32), *[add(0.1, [4096, 8192])] * 9, launch_ms=1)
    assert 7 < summary.per_step(summary.findings[1].lost_ms) <= 8  # Eight launches fewer.
    assert [each.id for each in summary.findings[:2]] == ["launch-bound", "unfused-ops"]
    assert "The CPU's speed limits the gain" in summary.findings[2].message
    assert gains(summary)["fp32-matmul"] == 0.2  # The least that is listed.


@pytest.mark.provokes("ZeroDivisionError")
def test_a_rule_that_fails_costs_only_its_own_finding(monkeypatch):
    monkeypatch.setattr(findings, "RULES", [Rule("broken", lambda facts: 1 / 0), *findings.RULES])
    summary = job(product(SGEMM, 20, FP32))
    assert list(gains(summary)) == ["fp32-matmul"] and "broken" not in summary.quiet_findings
    assert findings.RULE_FAILED.format("broken") in summary.notes
