"""Names from other chips and libraries than the zoo's. The verdicts are model-labelled, from naming conventions."""

import pytest

from stepsight.analysis.kernel_names import short_name, uses_tensor_cores

VERDICTS = {
    True: [
        "volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_nn",
        "turing_h1688cudnn_128x128_ldg8_relu_exp_small_nhwc_tn_v1",
        "ampere_s16816gemm_bf16_64x64_ldg8_stages_64x5_nt",
        "void cutlass::Kernel<cutlass_80_wmma_tensorop_f16_s161616gemm_f16_32x32_32x1_tn_align2>(Params)",
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<Mainloop>>>(Params)",
        "cutlass3x_sm100_tensorop_s256x256x16gemm_bf16_bf16_f32_void_bf16_256x256x64_2x1x1_0_tnn_align8_2sm",
    ],
    False: [
        "ampere_sgemm_64x32_sliced1x4_nn",
        "volta_fp16_sgemm_fp16_128x32_nn",
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void at::native::vectorized_elementwise_kernel<4, at::native::lgamma_kernel_cuda(int)>(int)",
        "void at::native::multi_tensor_apply_kernel<TensorOpFunctor<float>>(int)",
        "void flash::flash_fwd_splitkv_combine_kernel<Flash_fwd_kernel_traits<128>>(Flash_fwd_params)",
        "void cutlass::device_kernel<flash::FlashAttnBwdPreprocess<cutlass::bfloat16_t>>(Params)",
        "fmha_cutlassF_f32_aligned_64x64_rf_sm75(AttentionKernel<float>::Params)",
    ],
    None: [
        "triton_poi_fused_add_0",
        "triton_tem_fused_mm_1",
        "flash_fwd_kernel",
        "my_wmma_sgemm",
        "fused_norm_kernel",
        "void at::native::tinygemm_m16n8k16_chunk_kernel<4>(void*)",
        "void mine::step<float>(cutlass::gemm::warp::MmaTensorOp*)",
        "",
    ],
}


@pytest.mark.parametrize(("name", "verdict"), [(name, key) for key, names in VERDICTS.items() for name in names])
def test_verdict(name, verdict):
    assert uses_tensor_cores(name) is verdict


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_64x64>(T1::Params)", "cutlass_80_simt_sgemm_64x64"),
        (
            "void at::native::elementwise_kernel<(int)4, at::native::FillFunctor<float>>(int)",
            "elementwise<FillFunctor>",
        ),
        ("void <unnamed>::softmax_warp_forward<float, (int)7>(T2 *)", "softmax_warp_forward"),
        ("std::enable_if<!T7, void>::type internal::gemvx::kernel<int, float>(T13)", "gemvx::kernel"),
        ("(odd)", "(odd)"),
    ],
)
def test_short_name(name, short):
    assert short_name(name) == short
