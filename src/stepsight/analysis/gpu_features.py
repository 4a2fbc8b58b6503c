"""What a capture's GPUs can do. Their compute capability decides, and their names where a file lacks it."""

from __future__ import annotations

import re

from stepsight.summary.figures import Gpu

_VOLTA, _TURING, _AMPERE = 7.0, 7.5, 8.0
# Turing's smallest chips have its compute capability, but no tensor cores.
_SMALL_TURING = re.compile(r"GTX|\b(MX\d+|T([456]00|550|1[02]00|2000))\b")
_BEFORE_VOLTA = re.compile(r"\b(P100|P40?|K[48]0|M[46]0|TITAN Xp?)\b|Quadro [KMP]")
_BEFORE_AMPERE = re.compile(r"V100|\bT4G?\b|RTX 20[678]0|TITAN|Quadro")


def has_tensor_cores(gpu: Gpu) -> bool:
    """True unless they are known to be missing."""
    if gpu.compute_capability is None:
        return not (_any_named(gpu, _BEFORE_VOLTA) or _any_named(gpu, _SMALL_TURING))
    if gpu.compute_capability == _TURING:
        return not _any_named(gpu, _SMALL_TURING)
    return gpu.compute_capability >= _VOLTA


def has_bf16(gpu: Gpu) -> bool:
    """Whether the tensor cores take bf16, and with it TF32."""
    if gpu.compute_capability is None:
        return has_tensor_cores(gpu) and not _any_named(gpu, _BEFORE_AMPERE)
    return gpu.compute_capability >= _AMPERE


def _any_named(gpu: Gpu, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, gpu.devices))
