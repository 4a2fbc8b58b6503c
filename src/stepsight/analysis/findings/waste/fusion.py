"""Chains of memory-bound kernels, each of which reads what the one before it has just written."""

from __future__ import annotations

import re
from math import prod

import pandas as pd

from stepsight.analysis import advice
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.findings.savings import Saving
from stepsight.analysis.findings.waste import rates
from stepsight.analysis.findings.waste.claims import BY_NAMES, longest_in, time_in, waste_claim
from stepsight.analysis.findings.waste.compiler_effects import other_effects
from stepsight.analysis.model.categories import MATRIX
from stepsight.analysis.model.traffic import element_bytes
from stepsight.analysis.model.workload import Workload
from stepsight.readers.operators import Operator

# torch's and cuDNN's own. Other libraries' kernels are fused already, and the compiler leaves them be.
# A fill reads nothing, so it is in no chain.
_EAGER_KERNEL = r"^(?!.*(multi_tensor_apply|FillFunctor)).*\bat::|softmax_warp_|cudnn::(bn_|batchnorm_)"
_COMPILED_KERNEL = r"^triton_(poi|red|per)_"
# Their statistics are of more than fits on the chip, so they stay several kernels, and read their inputs twice.
_TWO_PASSES = r"(batch|group)_norm"
_WORTH_A_MENTION = 0.01  # Of the kernel time.
_LEAST_SHARE_FROM_FUSING = 0.2  # Of all that compiling wins.
_SHORTEST_KERNEL_MS = 0.002
_MOST_ASSUMED_SPEEDUP = 4  # Of a chain whose bytes are not known.


def unfused_ops(facts: Facts) -> Claim | None:
    if (work := facts.work) is None or not work.is_ordered:
        return None
    rows = work.in_category("elementwise", "normalization") & work.kernel_matches(_EAGER_KERNEL)
    if not rows.any():
        return None
    fused_ms, is_kept = _fused(facts, work, rows)
    time, evidence = time_in(facts, work, rows)
    longest, operator = longest_in(work, rows)
    launches = work.rows["launches"]
    message = (
        f"Elementwise operators, casts, norms and losses each make a separate pass over memory: "
        f"{facts.count(launches[rows].sum(), 'kernel')} take {time}. {longest} "
        f"Fused into {facts.count(launches[is_kept].sum(), 'kernel')}, they need about {facts.time(fused_ms.sum())}."
    )
    if not operator:
        message += (
            f" {BY_NAMES}. The estimate assumes that a fused chain takes as long as its longest kernel, and at least "
            "a quarter of its time now."
        )
    after, effects = _with_other_effects(facts, work, fused_ms)
    return waste_claim(
        facts,
        work,
        Saving.of(work, after, removed=(rows & ~is_kept) | (after == 0)),
        title="Memory-bound kernels are not fused",
        message=message + effects,
        fix=advice.fuse_kernels(facts.job),
        evidence=evidence | operator | {"kernels": float(launches[rows].sum())},
    )


def _with_other_effects(facts: Facts, work: Workload, fused_ms: pd.Series[float]) -> tuple[pd.Series[float], str]:
    """The kernels' times with all else that compiling does, and a sentence on each effect that matters.

    Where those effects dwarf the fusing, they are left to their own findings, which name the real cause.
    """
    if work.kernel_matches(_COMPILED_KERNEL).any():
        return fused_ms, ""
    after, sentences = fused_ms, ""
    for effect, changed_ms in other_effects(facts, work).items():
        best = after.fillna(changed_ms).mask(changed_ms < after, changed_ms)
        won_ms = after.fillna(work.ms).sum() - best.fillna(work.ms).sum()
        if abs(won_ms) > _WORTH_A_MENTION * work.ms.sum():
            sentences += f" {effect}, which {'saves' if won_ms > 0 else 'costs'} {facts.time(abs(won_ms))}."
        after = best
    if (work.ms - fused_ms).sum() < _LEAST_SHARE_FROM_FUSING * (work.ms - after).sum():
        return fused_ms, ""
    return after, sentences


def chain_numbers(work: Workload) -> pd.Series[int]:
    """A chain ends with its step or call, or at a kernel that the compiler can't fuse, such as a matrix product."""
    step = work.rows["step"]
    place_in_step = work.in_category(*MATRIX, "optimizer", "communication").groupby(step).cumsum()
    return work.rows.groupby([step, place_in_step]).ngroup()


def _fused(facts: Facts, work: Workload, rows: pd.Series[bool]) -> tuple[pd.Series[float], pd.Series[bool]]:
    """The time of these rows once fused, and one row for each kernel that is left.

    A chain's operators on tensors of one size become one kernel. It moves as many tensors as the one among them that
    moves the most, in the narrowest type among them.
    """
    own = pd.DataFrame(
        {
            "chain": chain_numbers(work),
            "size": work.of_operator(_largest_size).fillna(0),
            "tensors": work.of_operator(_tensors_moved),
            "width": work.of_operator(_narrowest_float),
            "ms": work.ms,
            "launches": work.rows["launches"],
        }
    )[rows]
    groups = own.groupby(["chain", "size"], sort=False)
    moved = own["size"] * own["launches"] * groups["tensors"].transform("max") * groups["width"].transform("min")
    now = groups["ms"].transform("sum")
    assumed = groups["ms"].transform("max").clip(lower=now / _MOST_ASSUMED_SPEEDUP)
    needed = rates.memory_ms(moved, facts.summary.compute, rates.FUSED).fillna(assumed)
    needed = needed.clip(lower=_SHORTEST_KERNEL_MS * own["launches"])
    fused_ms = own["ms"] * (needed / now).clip(upper=1)
    is_kept = (groups.cumcount() == 0) | work.operator_matches(_TWO_PASSES)[rows]
    return fused_ms.reindex(work.rows.index), is_kept.reindex(work.rows.index, fill_value=False)


def _largest_size(operator: Operator) -> int | None:
    return max(map(prod, operator.shapes), default=None)


def _tensors_moved(operator: Operator) -> int | None:
    """Its inputs of the largest size, and an output. A copy's output is among its inputs."""
    sizes = list(map(prod, operator.shapes))
    if not sizes:
        return None
    if operator.name == "aten::copy_":
        return 2
    reads = 2 if re.search(_TWO_PASSES, operator.name) else 1
    return reads * sizes.count(max(sizes)) + 1


def _narrowest_float(operator: Operator) -> int | None:
    """In bytes. nsys records no types."""
    return min((element_bytes(dtype) or 4 for dtype in operator.dtypes if dtype and "float" in dtype), default=None)


RULES = [Rule("unfused-ops", unfused_ops, cause="kernels")]
