"""Matrix work in 32 bits: in plain fp32, or in TF32."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste.attention import score_rows
from stepsight.analysis.findings.waste.claims import longest_in, time_in, waste_claim
from stepsight.analysis.findings.waste.fusion import chain_numbers
from stepsight.analysis.findings.waste.layout import CUDNN_BATCH_NORM
from stepsight.analysis.findings.waste.slow_products import is_tf32, on_fast_path, rows_of_kind
from stepsight.analysis.gpu_features import has_bf16
from stepsight.analysis.model.categories import MATRIX
from stepsight.analysis.model.workload import Workload

# Where FLOPs are not known. Both lie at or below what the data sheets would give.
FP32_SPEEDUP, TF32_SPEEDUP = 5, 2
_BF16_BATCH_NORM_SLOWDOWN = 1.5  # In NCHW, of torch's kernels in bf16 against cuDNN's in fp32.
# Autocast runs these in fp32, and with them what follows until the next matrix product.
_STAYS_FP32 = r"(?i)softmax|(layer|group|rms)_?norm|GammaBeta|RowwiseMoments|pow_tensor|rsqrt"


def fp32_matmul(facts: Facts) -> Claim | None:
    return _claim(facts, is_mostly_tf32=False)


def tf32_math(facts: Facts) -> Claim | None:
    return _claim(facts, is_mostly_tf32=True)


def _claim(facts: Facts, *, is_mostly_tf32: bool) -> Claim | None:
    """One fix serves both kinds of kernel, so the finding for the longer kind has the gain of both."""
    if (work := facts.work) is None:
        return None
    fp32, tf32 = _in_32_bits(facts, work)
    if not (fp32 | tf32).any() or is_mostly_tf32 != (work.ms[tf32].sum() > work.ms[fp32].sum()):
        return None
    after_fp32, fp32_method = on_fast_path(facts, work, fp32, FP32_SPEEDUP)
    after_tf32, tf32_method = on_fast_path(facts, work, tf32, TF32_SPEEDUP)
    if is_mostly_tf32:
        title, main, others, method = "Matrix math runs in TF32", tf32, fp32, tf32_method
        what, other = "Matrix products, convolutions and attention run in TF32, at half the 16-bit rate at best", "fp32"
    else:
        title, main, others, method = "fp32 math misses the tensor cores", fp32, tf32, fp32_method
        what, other = "Matrix products and convolutions in fp32 run without tensor cores", "TF32"
    time, evidence = time_in(facts, work, main)
    longest, operator = longest_in(work, main)
    message = f"{what}: {time}. {longest} {method}"
    if work.ms[others].sum() > work.ms[main].sum() / 20:
        message += f" The same fix speeds up another {facts.time(work.ms[others].sum())} in {other}."
    after = after_fp32.fillna(after_tf32).fillna(work.ms.where(_halved(work, fp32 | tf32)) / 2)
    if has_bf16(facts.summary.gpu) and (norms := work.kernel_matches(CUDNN_BATCH_NORM)).any():
        after = after.mask(norms, work.ms * _BF16_BATCH_NORM_SLOWDOWN)
        message += (
            " In NCHW, batch norm is slower in bf16, which lowers the gain until you switch to `channels_last` too."
        )
    fix = advice.mixed_precision(facts.job, has_bf16=has_bf16(facts.summary.gpu), uses_tf32=is_mostly_tf32)
    saving = Saving.of(work, after)
    return waste_claim(facts, work, saving, title=title, message=message, fix=fix, evidence=evidence | operator)


def _in_32_bits(facts: Facts, work: Workload) -> tuple[pd.Series[bool], pd.Series[bool]]:
    """The rows in plain fp32 and in TF32. Under autocast, SDPA's math path is in fp32 too, which SDPA's fix ends."""
    fp32, tf32 = rows_of_kind(facts, work, "fp32-matmul"), work.kernel_is(is_tf32)
    flops = work.rows["flops"]
    if flops[~fp32 & ~tf32].sum() > flops.sum() / 2:
        is_attention = score_rows(work).notna()
        return fp32 & ~is_attention, tf32 & ~is_attention
    return fp32, tf32


def _halved(work: Workload, in_32_bits: pd.Series[bool]) -> pd.Series[bool]:
    """The memory-bound kernels that would move half the bytes, since the products before them give 16 bits."""
    chains = chain_numbers(work)
    stays_fp32 = chains.isin(chains[work.kernel_matches(_STAYS_FP32)])
    products_in_32_bits = in_32_bits.astype(float).where(work.in_category(*MATRIX))
    follows_32_bits = products_in_32_bits.groupby(work.rows["step"]).ffill() == 1
    return work.in_category("elementwise", "layout") & follows_32_bits & ~stays_fp32 & work.is_ordered


RULES = [Rule("fp32-matmul", fp32_matmul, cause="kernels"), Rule("tf32-math", tf32_math, cause="kernels")]
