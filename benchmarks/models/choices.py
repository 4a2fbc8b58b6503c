"""The choices that a job's author makes, and how the fix of each finding changes them."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Choices:
    """How a model is run. The defaults are torch's, under which convolutions use TF32 and products don't."""

    tf32: bool = False
    bf16: bool = False
    channels_last: bool = False
    sdpa: bool = False
    padded_vocabulary: bool = False
    fused_optimizer: bool = False
    checkpointing: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    tiny: bool = False  # For a trial on the CPU, where nothing is learned from the times.

    def size(self, full: int) -> int:
        return max(full // 32, 2) if self.tiny else full

    def fixed(self, *findings: str) -> Choices:
        return replace(self, **{name: value for finding in findings for name, value in FIXES[finding].items()})


FIXES = {
    "fp32-matmul": {"bf16": True},
    "tf32-math": {"bf16": True},
    "memory-format": {"channels_last": True},
    "unfused-attention": {"sdpa": True},
    "misaligned-matmul": {"padded_vocabulary": True},
    "unfused-optimizer": {"fused_optimizer": True},
    "recomputation": {"checkpointing": False},
    "unfused-ops": {"compiled": True},
    "launch-bound": {"compiled": True, "cuda_graphs": True},
}
