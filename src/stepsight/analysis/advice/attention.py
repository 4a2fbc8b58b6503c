"""Advice on fused attention."""

from __future__ import annotations

from stepsight.analysis.advice.snippet import Snippet, reference_to, with_code
from stepsight.analysis.job import Job

TRANSFORMERS = Snippet('$model.set_attn_implementation("sdpa")')
WRITTEN_OUT = Snippet("""
    # q, k and v are (batch, heads, length, head size). The scale is 1 / sqrt(head size).
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v,
        is_causal=is_causal,  # True takes the place of a triangular mask, and is fastest.
        attn_mask=mask,  # None, or for any other mask, True where a query may attend.
        dropout_p=dropout if self.training else 0.0,
    )
""")

_NUMERICS = " Rounding and dropout's random numbers change, and attention weights are no longer returned."


def fuse_attention(job: Job, *, fell_back: bool) -> str:
    """`fell_back` says that SDPA is called already, and took its math path. The finding's message says why."""
    if fell_back:
        return (
            "Give SDPA what its fused kernels take: 4-D inputs in bf16 or fp16, whose last dimension is contiguous "
            "and a multiple of 8. Remove any `sdpa_kernel(SDPBackend.MATH)`. Under "
            "`sdpa_kernel(SDPBackend.FLASH_ATTENTION)` a call that can't be fused raises, and torch says why. "
            "A fused kernel changes rounding."
        )
    model = job.transformers_model
    if model and model.attention == "eager" and model.has_sdpa:
        prose = (
            'Switch the model from eager attention to SDPA, as here or by loading with `attn_implementation="sdpa"`.'
        )
        return with_code(prose + _NUMERICS, TRANSFORMERS, model=reference_to(model.path))
    prose = "Replace the scores, mask, softmax and product with one call of SDPA, which never stores the scores."
    if model and model.attention == "eager":
        prose += f" transformers has none for `{model.kind}`, so this means overriding its attention layer."
    elif job.framework is None:
        prose += ' Load a transformers model with `attn_implementation="sdpa"`.'
    if model is None:
        prose += " `nn.MultiheadAttention` calls it if given `need_weights=False`."
    return with_code(prose + _NUMERICS, WRITTEN_OUT)
