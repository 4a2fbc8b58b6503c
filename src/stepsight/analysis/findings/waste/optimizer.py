"""An optimizer that makes a pass over its parameters and state for each term of its formula."""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste.claims import time_in, waste_claim
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import OPTIMIZER_STEP


class _Update(NamedTuple):
    """How to tell what an optimizer's fused kernel would take, from one of the kernels that it runs once today."""

    kernel: str
    tensors: int  # How many tensors of the parameters' size that kernel reads and writes.
    fused_tensors: int


_ADAM = _Update(r"PointwiseOp\w+<.*divides|addcdiv", tensors=4, fused_tensors=7)
_SGD_WITH_MOMENTUM = _Update(
    r"BinaryOpScalarFunctor<.*multiplies|AUnaryFunctor<.*MulFunctor", tensors=2, fused_tensors=5
)
_UPDATES = {"Adam": _ADAM, "AdamW": _ADAM, "SGD": _SGD_WITH_MOMENTUM}
# A fused update, and the clipping and unscaling of gradients that can run in the optimizer's phase.
_STAYS = r"(?i)fused|LpNorm|NormOps|non_finite|amp_update|BinaryOpScalarTensorFunctor"


def unfused_optimizer(facts: Facts) -> Claim | None:
    if (work := facts.work) is None:
        return None
    rows = work.in_category("optimizer") & ~work.kernel_matches(_STAYS)
    if (name := _optimizer_name(facts, work, rows)) not in _UPDATES:
        return None
    update, fix = _UPDATES[name], advice.fuse_optimizer(facts.job, name)
    once = rows & work.kernel_matches(update.kernel)
    if fix is None or not once.any():
        return None
    fused_ms = work.ms[once].sum() * update.fused_tensors / update.tensors
    time, evidence = time_in(facts, work, rows)
    is_foreach = (once & work.kernel_matches("multi_tensor_apply")).any()
    how = "for each term of its formula" if is_foreach else "for each term of its formula and each parameter"
    message = (
        f"{name} launches kernels {how}: {facts.count(work.rows['launches'][rows].sum(), 'kernel')} take {time}. "
        f"Fused, it reads and writes its parameters and state once, in about {facts.time(fused_ms)}."
    )
    after = work.ms.where(rows) * min(fused_ms / work.ms[rows].sum(), 1)
    saving = Saving.of(work, after, removed=rows & ~once if is_foreach else rows)
    title = "The optimizer is not fused"
    return waste_claim(facts, work, saving, title=title, message=message, fix=fix, evidence=evidence)


def _optimizer_name(facts: Facts, work: Workload, rows: pd.Series[bool]) -> str:
    """From torch's range around its step, or else from its kernels, which tell Adam but not SGD from their like."""
    steps = (each.name for each in work.operators if each.name.startswith(OPTIMIZER_STEP))
    if names := {name.removeprefix(OPTIMIZER_STEP).removesuffix(".step") for name in steps}:
        return min(names & _UPDATES.keys(), default="")
    if facts.job.optimizer:
        return facts.job.optimizer
    return "AdamW" if (rows & work.kernel_matches("(?i)lerp")).any() else ""


RULES = [Rule("unfused-optimizer", unfused_optimizer, cause="kernels")]
