"""Which matrix kernels miss the tensor cores' fast path, and how long their work would take on it."""

from __future__ import annotations

import re

import pandas as pd

from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.findings.waste.claims import BY_NAMES
from stepsight.analysis.findings.waste.rates import matrix_ms
from stepsight.analysis.gpu_features import has_tensor_cores
from stepsight.analysis.model.workload import Workload
from stepsight.summary.figures import Kernel

_PRODUCT = re.compile(
    r"(?<![a-z])[sh]gemm|_[sh]cudnn|xmma_\w*(gemm|fprop|[dw]grad)\w*_[fh]fma|[dw]grad\w*_engine"
    r"|simt_[sh](fprop|[dw]grad)|winograd(Forward|Wgrad)|^fmha_cutlass[FB]_f32"
)
_NARROW = re.compile(r"(?i)half|bfloat|(?<![a-z0-9])(fp16|b?f16|bf16bf16|f16f16)|hgemm|hcudnn")
# Doubles, complex numbers and integers: neither mixed precision nor padding to 8 is the fix for them.
_OTHER_TYPES = re.compile(r"double|f64|complex|cf32|[dz]884|[cdz]1688|(?<![a-z])(int8(?!_t)|i8(?!\d))")
_TF32 = re.compile(
    r"tf32|tensorop_s1688(gemm|fprop|[dw]grad)_(?!\w*f16)|^fmha_cutlass[FB]_f32|^nvjet_(sm\d+_)?s[a-z]{2}_"
)
_ELEMENTS = re.compile(r"cutlass\w*(?:gemm|fprop|grad)\w*_align(\d+)\b")


def kind_of(row: Kernel) -> str | None:
    """The finding that a kernel belongs to, if it is "fp32-matmul" or "misaligned-matmul"."""
    instance = row.name.partition("(T1")[0]
    if _OTHER_TYPES.search(instance):
        return None
    narrow = bool(_NARROW.search(instance))
    if not row.tensor_core and _PRODUCT.search(instance) and "split_k_kernel" not in instance:
        # A library takes a 16-bit product off the tensor cores only when its sizes don't fit them.
        return "misaligned-matmul" if narrow else "fp32-matmul"
    if row.tensor_core and (loads := _ELEMENTS.search(instance)) and not re.search(r"_f8|e[45]m[23]|_[su]8", instance):
        return "misaligned-matmul" if int(loads[1]) < (8 if narrow else 4) else None  # The fast path loads 16 bytes.
    return None


def is_tf32(row: Kernel) -> bool:
    return bool(row.tensor_core and _TF32.search(row.name))


def rows_of_kind(facts: Facts, work: Workload, kind: str) -> pd.Series[bool]:
    return work.kernel_is(lambda kernel: kind_of(kernel) == kind) & has_tensor_cores(facts.summary.gpu)


def on_fast_path(facts: Facts, work: Workload, rows: pd.Series[bool], speedup: float) -> tuple[pd.Series[float], str]:
    """The time of some matrix kernels in aligned 16-bit ones, and a sentence on how that was reckoned.

    `speedup` is assumed for those whose FLOPs, or whose GPU's peaks, are not known.
    """
    reckoned = matrix_ms(work, facts.summary.compute).where(rows)
    after = reckoned.fillna(work.ms / speedup).clip(upper=work.ms).where(rows)
    if work.ms[reckoned.notna()].sum() > work.ms[rows].sum() / 2:
        return after, f"Going by their FLOPs and bytes, they need only {facts.time(after.sum())}."
    why = BY_NAMES if facts.summary.compute.peak_tflops else "Their FLOPs or this GPU's peak are not known"
    return after, f"{why}, and the gain assumes that they become {speedup:g} times as fast."
