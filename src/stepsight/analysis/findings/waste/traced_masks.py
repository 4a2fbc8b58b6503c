"""What `torch.compile` does to the attention of a model from transformers before 5.18.

Those versions leave out a mask that isn't needed only when they run eagerly. Compiled, causal attention reads a whole
mask and no longer skips half its work, and other attention gets a mask with a stride that only SDPA's math path takes.
"""

from __future__ import annotations

import re
from math import nan, prod

import pandas as pd

from stepsight import markers
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.findings.waste import rates
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import SDPA, Operator
from stepsight.system.versions import numbers

_FIXED_IN = [5, 18]
_MODEL_FILE = re.compile(rf"{markers.THROUGH_LINE}modeling_\w+\.py")
# The math path's scores are in fp32. This often they are read or written, with the softmax and dropout fused.
_FORWARD_PASSES, _BACKWARD_PASSES = 5, 7


def with_traced_masks(facts: Facts, work: Workload) -> pd.Series[float]:
    """The time of each attention kernel that compiling would give a mask. NaN for the others."""
    unmasked = [each for each in work.operators if each.name == SDPA and [*map(len, each.shapes)] == [4, 4, 4]]
    after, rows, peaks = work.ms * nan, work.rows, facts.summary.compute
    if not _is_affected(facts):
        return after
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


def _is_affected(facts: Facts) -> bool:
    """A capture that doesn't record the version can show the library by its files' names, and is taken to be older."""
    if version := facts.job.recorded.get("transformers_version"):
        return numbers(version) < _FIXED_IN
    marks = [] if facts.capture is None else facts.capture.ranges["name"].unique()
    return any(mark.startswith(markers.LINE) and _MODEL_FILE.search(mark) for mark in marks)


def _takes_queries_of(work: Workload, call: Operator) -> pd.Series[bool]:
    return work.operator_is(lambda each: each.shapes and prod(each.shapes[0]) == prod(call.shapes[0]))
