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

_CONVERSION = r"(?i)nchwtonhwc|nhwctonchw"
# In NCHW each channel gets one block, which leaves much of a GPU idle. torch uses its own kernels for bf16.
_CUDNN_BATCH_NORM = r"bn_(fw_tr|bw)_1C11"
_SLOW_BATCH_NORM = rf"batch_norm_(backward|collect_statistics|transform_input)_kernel|{_CUDNN_BATCH_NORM}"
_BATCH_NORM_SPEEDUP = 2  # Where its bytes are not known.


def memory_format(facts: Facts) -> Claim | None:
    if (work := facts.work) is None or not (conversions := _conversions(work)).any():
        return None
    after = in_channels_last(facts, work)
    # Group norm has no kernel for channels_last on a GPU, so each of its tensors would be copied to NCHW and back.
    copying = rates.memory_ms(
        _bytes(work).where(work.operator_matches("group_norm")), facts.summary.compute, rates.BATCH_NORM
    )
    time, evidence = time_in(facts, work, conversions)
    message = f"The convolutions' tensors are in NCHW, so cuDNN converts them to NHWC and back: {time}."
    if (norms := work.kernel_matches(_SLOW_BATCH_NORM)).any():
        norm_ms = float(work.ms[norms].sum())
        message += (
            f" Batch norm takes {facts.time(norm_ms)} in NCHW, and would take about {facts.time(after[norms].sum())}."
        )
        evidence["batch_norm_ms"] = norm_ms
    if work.longest_operator(work.ms[conversions]) is None:
        message += f" {BY_NAMES}."
    in_3d = conversions & work.operator_is(lambda each: each.shapes and len(each.shapes[0]) == 5)
    return waste_claim(
        facts,
        work,
        Saving.of(work, after.fillna(work.ms + copying), removed=conversions),
        title="Convolutions run in NCHW",
        message=message,
        fix=advice.channels_last(facts.job, is_3d=bool(work.ms[in_3d].sum() > work.ms[conversions].sum() / 2)),
        evidence=evidence,
    )


def in_channels_last(facts: Facts, work: Workload) -> pd.Series[float]:
    """The time of each kernel that the memory format changes. NaN for the others."""
    conversions = _conversions(work)
    convolutions, _ = on_fast_path(facts, work, misaligned_by_layout(facts, work), ALIGNED_SPEEDUP)
    size, peaks = _bytes(work), facts.summary.compute
    norms = rates.memory_ms(size, peaks, rates.BATCH_NORM)
    norms = norms.mask(work.kernel_matches(_CUDNN_BATCH_NORM), rates.memory_ms(size, peaks, rates.CUDNN_BATCH_NORM))
    norms = norms.fillna(work.ms / _BATCH_NORM_SPEEDUP)
    norms = norms.clip(upper=work.ms).where(work.kernel_matches(_SLOW_BATCH_NORM))
    return convolutions.fillna(norms).mask(conversions, 0).where(pd.Series(conversions.any(), work.rows.index))


def _conversions(work: Workload) -> pd.Series[bool]:
    """Those that channels_last would end.

    torch has no such format for convolutions in one dimension. One on an image's few channels is converted in any
    format, so a vision transformer, which has no other, gains nothing.
    """
    in_1d = any(each.name == "aten::conv1d" for each in work.operators)
    is_flat = work.operator_is(lambda each: in_1d and each.shapes and each.shapes[0][2:-1] in ((), (1,)))
    conversions = work.kernel_matches(_CONVERSION) & ~is_flat
    on_image = work.operator_is(
        lambda each: any(len(shape) > 2 and shape[1] <= IMAGE_CHANNELS for shape in each.shapes)
    )
    return conversions & bool((conversions & ~on_image).any())


def _bytes(work: Workload) -> pd.Series[float]:
    """Each kernel's part of what its operator must move. With no types recorded, that is taken to be in 16 bits."""
    by_operator = work.rows.groupby("operator")
    calls_by_time = by_operator["calls"].transform("sum") * work.ms / by_operator["ms"].transform("sum")
    return work.of_operator(lambda each: elementwise_bytes(each, "bfloat16")) * calls_by_time


RULES = [Rule("memory-format", memory_format, cause="kernels")]
