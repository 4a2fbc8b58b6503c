"""What `torch.compile` does to a model's kernels besides fusing them."""

from __future__ import annotations

import re
from math import nan, prod

import pandas as pd

from stepsight import markers
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.findings.waste import rates
from stepsight.analysis.findings.waste.alignment import ALIGNED_SPEEDUP, misaligned_rows
from stepsight.analysis.findings.waste.layout import in_channels_last
from stepsight.analysis.findings.waste.slow_products import on_fast_path
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import CONVOLUTION, SDPA, Operator
from stepsight.system.versions import numbers

_FIXED_IN = [5, 18]
_MODEL_FILE = re.compile(rf"{markers.THROUGH_LINE}modeling_\w+\.py")
# The math path's scores are in fp32. This often they are read or written, with the softmax and dropout fused.
_FORWARD_PASSES, _BACKWARD_PASSES = 5, 7


def other_effects(facts: Facts, work: Workload) -> dict[str, pd.Series[float]]:
    """For each effect, in words, the time of the kernels that it changes. That is NaN for the others."""
    products = misaligned_rows(facts, work) & work.in_category("matmul")
    effects = {
        "The compiler also pads misaligned matrix products": on_fast_path(facts, work, products, ALIGNED_SPEEDUP)[0]
    }
    if _compiles_to_channels_last(work):
        effects["The compiler also converts convolutions to `channels_last`"] = in_channels_last(facts, work)
    if _has_old_transformers(facts):
        effect = "transformers before 5.18 gives compiled attention a mask, and so a different kernel"
        effects[effect] = _with_traced_masks(facts, work)
    return effects


def _compiles_to_channels_last(work: Workload) -> bool:
    """In training, Inductor keeps NCHW if a convolution has groups of several channels, or halves the channels."""
    for image, weight in (each.shapes[:2] for each in work.operators if each.name == CONVOLUTION and each.shapes[1:]):
        if len(image) != 4 or len(weight) != 4:
            return False
        outputs, inputs, height, _ = weight
        if 1 < inputs < image[1] or (2 * outputs <= inputs and height > 1):
            return False
    return True


def _with_traced_masks(facts: Facts, work: Workload) -> pd.Series[float]:
    """Those versions leave out a mask that isn't needed only when they run eagerly.

    Compiled, causal attention reads a whole mask and no longer skips half its work. Other attention gets a mask with a
    stride that only SDPA's math path takes.
    """
    unmasked = [each for each in work.operators if each.name == SDPA and [*map(len, each.shapes)] == [4, 4, 4]]
    after, rows, peaks = work.ms * nan, work.rows, facts.summary.compute
    is_product = work.in_category("matmul") & rows["flops"].notna()
    ms_per_flop = work.ms[is_product].sum() / (rows["flops"][is_product].sum() or nan)
    for call in unmasked:
        own = work.in_category("attention") & _takes_queries_of(work, call)
        if call.is_causal:
            after = after.mask(own, rates.masked_attention_ms(rows["flops"], peaks).clip(lower=work.ms))
        elif call.is_causal is not None:
            head_size = call.shapes[0][-1]
            scores = rows["flops"] / (4 * head_size)  # In the backward pass this counts each one 2.5 times.
            passes = (scores * _FORWARD_PASSES).mask(rows["is_backward"], scores / 2.5 * _BACKWARD_PASSES)
            after = after.mask(own, rates.memory_ms(4 * passes, peaks, rates.STREAMING) + rows["flops"] * ms_per_flop)
    return after


def _has_old_transformers(facts: Facts) -> bool:
    """A capture that doesn't record the version can show the library by its files' names, and is taken to be older."""
    if version := facts.job.recorded.get("transformers_version"):
        return numbers(version) < _FIXED_IN
    marks = [] if facts.capture is None else facts.capture.ranges["name"].unique()
    return any(mark.startswith(markers.LINE) and _MODEL_FILE.search(mark) for mark in marks)


def _takes_queries_of(work: Workload, call: Operator) -> pd.Series[bool]:
    return work.operator_is(lambda each: each.shapes and prod(each.shapes[0]) == prod(call.shapes[0]))
