"""Matrix products and convolutions whose sizes keep them from the fast kernels."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste.attention import score_rows
from stepsight.analysis.findings.waste.claims import longest_in, time_in, waste_claim
from stepsight.analysis.findings.waste.slow_products import on_fast_path, rows_of_kind
from stepsight.analysis.model.workload import Workload
from stepsight.analysis.units import round_up
from stepsight.readers.operators import Operator

ALIGNED_SPEEDUP = 3  # Where FLOPs are not known.
IMAGE_CHANNELS = 4  # Up to this many are the data's own, and can't be chosen.
_SMALLEST_VOCABULARY = 2000


def misaligned_matmul(facts: Facts) -> Claim | None:
    if (work := facts.work) is None or not (rows := misaligned_rows(facts, work)).any():
        return None
    after, method = on_fast_path(facts, work, rows, ALIGNED_SPEEDUP)
    time, evidence = time_in(facts, work, rows)
    longest, named = longest_in(work, rows)
    message = (
        f"Matrix products whose sizes or addresses are not aligned to 16 bytes fall back to slow kernels: {time}. "
        f"{longest} {method}"
    )
    operator = work.longest_operator(work.ms[rows])
    sizes = _odd_sizes(operator)[:3] if operator else []
    padded = {size: round_up(size, 64 if size > 512 else 8) for size in sizes}
    fix = advice.pad_sizes(facts.job, padded, is_vocabulary=_has_vocabulary(work, sizes))
    title = "Matrix sizes are misaligned"
    saving = Saving.of(work, after)
    return waste_claim(facts, work, saving, title=title, message=message, fix=fix, evidence=evidence | named)


def misaligned_rows(facts: Facts, work: Workload) -> pd.Series[bool]:
    """Those that padding would mend. Attention over an odd number of tokens is mended by SDPA, which needs no mask."""
    return rows_of_kind(facts, work, "misaligned-matmul") & ~misaligned_by_layout(facts, work) & score_rows(work).isna()


def misaligned_by_layout(facts: Facts, work: Workload) -> pd.Series[bool]:
    """A convolution in NCHW is misaligned by its image's size, whatever its channels are."""
    has_nothing_to_pad = work.operator_is(lambda each: _is_convolution(each) and each.shapes and not _odd_sizes(each))
    if work.ms[work.in_category("convolution")].sum() > work.ms[work.in_category("matmul")].sum():
        has_nothing_to_pad |= ~work.operator_is(lambda each: each.shapes)  # Most of its products are 1x1 convolutions.
    return rows_of_kind(facts, work, "misaligned-matmul") & has_nothing_to_pad


def _is_convolution(operator: Operator) -> bool:
    return "convolution" in operator.name


def _odd_sizes(operator: Operator) -> list[int]:
    """Only a product's two last sizes matter, and a convolution's channels."""
    if _is_convolution(operator):
        sizes = {shape[1] for shape in operator.shapes if len(shape) > 2 and shape[1] > IMAGE_CHANNELS}
    else:
        sizes = {size for shape in operator.shapes for size in shape[-2:] if size > 1}
    return sorted((size for size in sizes if size % 8), reverse=True)


def _has_vocabulary(work: Workload, sizes: list[int]) -> bool:
    """Whether an embedding has as many rows as one of the sizes."""
    tables = (each.shapes[0] for each in work.operators if each.name == "aten::embedding" and each.shapes)
    return any(table[0] in sizes and table[0] >= _SMALLEST_VOCABULARY for table in tables)


RULES = [Rule("misaligned-matmul", misaligned_matmul, cause="kernels")]
