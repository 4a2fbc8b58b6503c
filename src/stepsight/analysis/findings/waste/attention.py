"""Attention that writes its matrix of scores to memory: written out by hand, or in SDPA's math path."""

from __future__ import annotations

import re
from math import prod

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste.claims import time_in, waste_claim
from stepsight.analysis.findings.waste.rates import attention_ms
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import Operator, Shape

_MATH_PATH = "aten::_scaled_dot_product_attention_math"
_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_WIDEST_HEAD = 256  # That the flash kernels take.
_BACKWARD_FLOPS = 1.25  # A fused backward pass makes the scores again: five products for four.

_Scores = tuple[int, int, int]  # The matrices in a batch, over all heads, and each one's queries and keys.


def unfused_attention(facts: Facts) -> Claim | None:
    if (work := facts.work) is None or not (rows := (keys := score_rows(work)).notna()).any():
        return None
    products = rows & work.in_category("matmul")
    flops = work.rows["flops"].mask(work.rows["is_backward"], work.rows["flops"] * _BACKWARD_FLOPS)
    fused = attention_ms(flops, keys, facts.summary.compute, is_fp32=_is_fp32(work))
    # Where the GPU's peak is not known, a fused kernel is taken to need as long as the products alone.
    after = fused.fillna(work.ms).where(products, 0).where(rows)
    time, evidence = time_in(facts, work, rows)
    shape = _largest_scores(work, rows)
    message = (
        f"Attention writes its scores, of shape {code(str(list(shape)))}, to memory, and reads them back to scale, "
        f"mask and softmax them: {time}. A fused kernel keeps them on the chip, and needs {facts.time(after.sum())}."
    )
    if reason := _why_math_path(work):
        message += f" SDPA is called, but falls back to its math path, {reason}."
    return waste_claim(
        facts,
        work,
        Saving.of(work, after, removed=rows & ~products),
        title="Attention is not fused",
        message=message,
        fix=advice.fuse_attention(facts.job, fell_back=reason is not None),
        evidence=evidence | {"shapes": str(list(shape))},
    )


def score_rows(work: Workload) -> pd.Series[float]:
    """For each kernel that reads or writes attention's scores, their number of keys. NaN for the others."""
    known = _score_matrices(work.operators)

    def keys(operator: Operator) -> int | None:
        touched = [*map(_as_scores, operator.shapes), _output_of_product(operator)]
        return next((scores[2] for scores in touched if scores and scores in known), None)

    return work.of_operator(keys).mask(work.in_category("attention", "optimizer"))


def _score_matrices(operators: list[Operator]) -> set[_Scores | None]:
    """What a batched product of heads makes, a softmax normalizes, and a second batched product reads."""
    products = [each for each in operators if _output_of_product(each)]
    made = {_output_of_product(each) for each in products if _factors(each)[0][-1] <= _WIDEST_HEAD}
    read = {_as_scores(_factors(each)[0]) for each in products}
    return made & read & {_as_scores(shape) for each in operators if "softmax" in each.name for shape in each.shapes}


def _factors(product: Operator) -> tuple[Shape, ...]:
    return product.shapes[1:3] if product.name == "aten::baddbmm" else product.shapes[:2]


def _output_of_product(operator: Operator) -> _Scores | None:
    if operator.name not in _PRODUCTS or [len(shape) for shape in _factors(operator)] != [3, 3]:
        return None
    (batch, rows, _), (_, _, columns) = _factors(operator)
    return batch, rows, columns


def _as_scores(shape: Shape) -> _Scores | None:
    return (prod(shape[:-2]), shape[-2], shape[-1]) if len(shape) > 2 else None


def _largest_scores(work: Workload, rows: pd.Series[bool]) -> Shape:
    known = _score_matrices(work.operators)
    operators = (work.operators[index] for index in work.rows.loc[rows, "operator"].unique())
    shapes = [shape for each in operators for shape in each.shapes if _as_scores(shape) in known]
    return max(shapes, key=lambda shape: (prod(shape), len(shape)), default=())


def _is_fp32(work: Workload) -> bool:
    """By the model's products, since the math path makes its own in fp32 whatever it is given."""
    flops = work.rows["flops"]
    is_narrow = work.kernel_matches(r"(?i)half|bfloat|b?f16|hgemm|^nvjet_(sm\d+_)?[th]")
    return bool(flops[is_narrow].sum() < flops.sum() / 2)


def _why_math_path(work: Workload) -> str | None:
    """None if SDPA isn't what writes the scores."""
    call = next((each for each in work.operators if each.name == _MATH_PATH and len(each.shapes) >= 3), None)
    if call is None:
        if any(re.match(r"triton_.*_safe_softmax", each.name) for each in work.operators):
            return "once it is compiled. transformers before 5.18 causes that, with a mask that fused kernels refuse"
        return None
    (query, key, value), mask = call.shapes[:3], call.shapes[3:]
    if call.dtypes[:1] == ("float64",):
        return "since no fused kernel takes float64"
    if len(query) != 4:
        return f"since its inputs have {len(query)} dimensions, and fused kernels need `[batch, heads, tokens, size]`"
    if query[0] != key[0]:
        return "since the queries and keys differ in their batch size"
    if query[1] != key[1] and (mask or call.dtypes[:1] == ("float32",)):
        return "since the kernel for fp32 or for a mask needs as many heads of keys as of queries"
    if query[-1] % 8 or value[-1] % 8:
        return f"since the size of a head, {query[-1] if query[-1] % 8 else value[-1]}, is not a multiple of 8"
    return "perhaps because `sdpa_kernel` switches the fused kernels off, or an input's last dimension has a stride"


RULES = [Rule("unfused-attention", unfused_attention, cause="kernels", needs_operators=True)]
