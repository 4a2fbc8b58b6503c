"""Activation checkpointing in a job that has the memory to do with less of it."""

from __future__ import annotations

import re
from math import prod

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste.claims import time_in, waste_claim
from stepsight.analysis.model.categories import MATRIX
from stepsight.analysis.model.traffic import element_bytes
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import Operator
from stepsight.summary.formats import as_size

_USABLE_HEADROOM = 0.8  # The rest is left for fragmentation, and for batches that are larger than the window's.
_SAVES_NOTHING = re.compile(r"aten::(add|sub|neg|copy|cat|mean|sum|fill|zero|masked_fill)_?")


def recomputation(facts: Facts) -> Claim | None:
    if (work := facts.work) is None or not (rows := work.rows["is_recomputed"]).any():
        return None
    needed, headroom = _activation_bytes(work, rows), facts.summary.memory.headroom_bytes
    time, evidence = time_in(facts, work, rows)
    evidence["activation_bytes"] = round(needed)
    message = (
        f"Checkpointing runs forward work again in the backward pass: {time}. "
        f"Keeping those activations would take up to {as_size(needed)} more"
    )
    share = 1.0
    if headroom is None:
        message += ". The capture does not record the job's memory, so check that there is room."
    else:
        evidence["headroom_bytes"] = headroom
        message += f", and {as_size(headroom)} are free at the peak."
        if needed > _USABLE_HEADROOM * headroom:
            share = int(10 * _USABLE_HEADROOM * headroom / needed) / 10
            message += f" The gain is for the {share:.0%} of them that fit."
    whole = Saving.of(work, work.ms.where(rows) * 0, removed=rows)
    return waste_claim(
        facts,
        work,
        Saving(whole.ms * share, whole.launches * share),
        title="Activations are recomputed",
        message=message,
        fix=advice.checkpoint_less(facts.job, share=share),
        evidence=evidence,
    )


def _activation_bytes(work: Workload, rows: pd.Series[bool]) -> float:
    """What the recomputed operators would save for one backward pass. A step can have several."""
    is_backward = work.rows.loc[work.in_category(*MATRIX), "is_backward"]
    begins_pass = is_backward & ~is_backward.shift(fill_value=False)
    passes = work.rows["launches"][is_backward.index][begins_pass].sum()
    return float((work.of_operator(_saved_bytes) * work.rows["calls"])[rows].sum() / (passes or 1))


def _saved_bytes(operator: Operator) -> int:
    """Its inputs, though some are weights, or are shared with other operators. With no types they count as fp32."""
    if _SAVES_NOTHING.fullmatch(operator.name):
        return 0
    dtypes = operator.dtypes or (None,) * len(operator.shapes)
    return sum(prod(shape) * (element_bytes(dtype) or 4) for shape, dtype in zip(operator.shapes, dtypes, strict=True))


RULES = [Rule("recomputation", recomputation, cause="kernels", needs_operators=True)]
