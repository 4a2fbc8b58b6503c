"""How long some work takes in a good kernel, at the shares of a GPU's peaks that such kernels were seen to reach.

The shares are from an H100 and an H200, and docs/methods.md lists them.
A time is NaN where the work or the GPU's peak is not known.
"""

from __future__ import annotations

from math import nan

import pandas as pd

from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import Operator
from stepsight.summary.model import Compute

# Of the peak FLOP/s in 16 bits.
_PRODUCT, _CONVOLUTION, _LONG_ATTENTION = 0.72, 0.45, 0.4
_HALF_RATE_KEYS = 256  # Attention over this many keys runs at half the rate of a long sequence's.
_MASKED_ATTENTION = 0.25  # With a mask that is read from memory.
_FP32_ATTENTION_SLOWDOWN = 9  # The one fused kernel for fp32 makes each product from three in TF32.

# Of the peak bytes/s.
STREAMING = 0.85  # A matrix product, or an elementwise kernel on contiguous tensors.
FUSED = 0.6  # A compiled chain, which reads some of its tensors twice.
# Eager batch norm in channels_last, which takes several passes: torch's own, and cuDNN's.
BATCH_NORM, CUDNN_BATCH_NORM = 0.27, 0.5


def memory_ms(size: pd.Series[float], peaks: Compute, share: float) -> pd.Series[float]:
    """To read or write `size` bytes."""
    return size / (share * (peaks.peak_gb_per_s or nan) * 1e6)


def attention_ms(flops: pd.Series[float], keys: pd.Series[float], peaks: Compute, *, is_fp32: bool) -> pd.Series[float]:
    """In a fused kernel, over sequences of `keys` keys."""
    share = _LONG_ATTENTION * keys / (keys + _HALF_RATE_KEYS)
    return _compute_ms(flops, peaks) / (share / _FP32_ATTENTION_SLOWDOWN if is_fp32 else share)


def masked_attention_ms(flops: pd.Series[float], peaks: Compute) -> pd.Series[float]:
    return _compute_ms(flops, peaks) / _MASKED_ATTENTION


def matrix_ms(work: Workload, peaks: Compute) -> pd.Series[float]:
    """Each matrix kernel's work in 16 bits, aligned and on the tensor cores: the longer of its FLOPs and its bytes."""
    flops = work.rows["flops"]
    computing = (
        (_compute_ms(flops, peaks) / _PRODUCT)
        .mask(work.in_category("convolution"), _compute_ms(flops, peaks) / _CONVOLUTION)
        .mask(work.in_category("attention"), attention_ms(flops, work.of_operator(_keys), peaks, is_fp32=False))
    )
    return computing.clip(lower=memory_ms(2 * work.rows["elements"], peaks, STREAMING))


def _compute_ms(flops: pd.Series[float], peaks: Compute) -> pd.Series[float]:
    return flops / ((peaks.peak_tflops or nan) * 1e9)


def _keys(operator: Operator) -> int | None:
    """Attention's operators differ in whether the heads or the sequence come second. The sequence is the longer."""
    return max((max(shape[1:3]) for shape in operator.shapes[:3] if len(shape) == 4), default=None)
