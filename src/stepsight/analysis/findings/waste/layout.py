"""Convolutions and batch norm in NCHW, where the tensor cores want the channels last."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste import rates
from stepsight.analysis.findings.waste.alignment import ALIGNED_SPEEDUP, IMAGE_CHANNELS, misaligned_by_layout
from stepsight.analysis.findings.waste.claims import BY_NAMES, time_in, waste_claim
from stepsight.analysis.findings.waste.slow_products import on_fast_path
from stepsight.analysis.model.traffic import elementwise_bytes
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import Operator

_CONVERSION = r"(?i)nchwtonhwc|nhwctonchw"
# In NCHW each channel gets one block, which leaves much of a GPU idle. torch uses its own kernels for bf16.
CUDNN_BATCH_NORM = r"bn_(fw_tr|bw)_1C11"
_SLOW_BATCH_NORM = rf"batch_norm_(backward|collect_statistics|transform_input)_kernel|{CUDNN_BATCH_NORM}"
_BATCH_NORM_SPEEDUP = 2  # Where its bytes are not known.


def memory_format(facts: Facts) -> Claim | None:
    if (work := facts.work) is None:
        return None
    conversions, norms = _in_nchw(work)
    if not (rows := conversions | norms).any():
        return None
    after = in_channels_last(facts, work)
    _, evidence = time_in(facts, work, rows)
    message = "The convolutions' tensors are in NCHW."
    if conversions.any():
        message += f" cuDNN converts them to NHWC and back, which takes {facts.time(work.ms[conversions].sum())}."
    if norms.any():
        evidence["batch_norm_ms"] = norm_ms = float(work.ms[norms].sum())
        message += f" Batch norm takes {facts.time(norm_ms)}, and would take about {facts.time(after[norms].sum())}."
    if work.longest_operator(work.ms[rows]) is None:
        message += f" {BY_NAMES}."
    # Group norm has no kernel for channels_last on a GPU, so each of its tensors would be copied to NCHW and back.
    copied = _bytes(work).where(work.operator_matches("group_norm"))
    after = after.fillna(work.ms + rates.memory_ms(copied, facts.summary.compute, rates.BATCH_NORM))
    in_3d = rows & work.operator_is(lambda each: each.shapes and len(each.shapes[0]) == 5)
    return waste_claim(
        facts,
        work,
        Saving.of(work, after, removed=conversions),
        title="Convolutions run in NCHW",
        message=message,
        fix=advice.channels_last(facts.job, is_3d=bool(work.ms[in_3d].sum() > work.ms[rows].sum() / 2)),
        evidence=evidence,
    )


def in_channels_last(facts: Facts, work: Workload) -> pd.Series[float]:
    """The time of each kernel that the memory format changes. NaN for the others."""
    conversions, norms = _in_nchw(work)
    by_image_size = misaligned_by_layout(facts, work) & bool((conversions | norms).any())
    convolving, _ = on_fast_path(facts, work, by_image_size, ALIGNED_SPEEDUP)
    size, peaks = _bytes(work), facts.summary.compute
    normalizing = (
        rates.memory_ms(size, peaks, rates.BATCH_NORM)
        .mask(work.kernel_matches(CUDNN_BATCH_NORM), rates.memory_ms(size, peaks, rates.CUDNN_BATCH_NORM))
        .fillna(work.ms / _BATCH_NORM_SPEEDUP)
        .clip(upper=work.ms)
    )
    return convolving.mask(norms, normalizing).mask(conversions, 0)


def _in_nchw(work: Workload) -> tuple[pd.Series[bool], pd.Series[bool]]:
    """The conversions that channels_last would end, and the batch norms that it would speed up.

    torch has no such format for convolutions in one dimension. One on an image's few channels is converted in any
    format, so a vision transformer, which has no other, gains nothing.
    """
    has_1d = any(each.name == "aten::conv1d" for each in work.operators)
    is_flat = work.operator_is(lambda each: each.shapes and _is_flat(each, has_1d=has_1d))
    conversions = work.kernel_matches(_CONVERSION) & ~is_flat
    norms = work.kernel_matches(_SLOW_BATCH_NORM) & ~is_flat & bool(work.in_category("convolution").any())
    is_worthwhile = norms.any() or (conversions & ~work.operator_is(_takes_image)).any()
    return conversions & bool(is_worthwhile), norms


def _is_flat(operator: Operator, *, has_1d: bool) -> bool:
    """torch runs a convolution in one dimension as one in two, with a height of 1."""
    shape = operator.shapes[0]
    return len(shape) < 4 or (has_1d and shape[2] == 1)


def _takes_image(operator: Operator) -> bool:
    return any(len(shape) > 2 and shape[1] <= IMAGE_CHANNELS for shape in operator.shapes)


def _bytes(work: Workload) -> pd.Series[float]:
    """Each kernel's part of what its operator must move. With no types recorded, that is taken to be in 16 bits."""
    by_operator = work.rows.groupby("operator")
    calls_by_time = by_operator["calls"].transform("sum") * work.ms / by_operator["ms"].transform("sum")
    return work.of_operator(lambda each: elementwise_bytes(each, "bfloat16")) * calls_by_time


RULES = [Rule("memory-format", memory_format, cause="kernels")]
