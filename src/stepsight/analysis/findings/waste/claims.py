"""What the findings about wasteful work have in common: their gain, and the layers and operators concerned."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis.findings.rule import Claim, Facts, code
from stepsight.analysis.findings.savings import Saving, gain_of
from stepsight.analysis.model.workload import Workload
from stepsight.analysis.units import pct
from stepsight.readers.operators import Operator
from stepsight.summary.figures import Evidence

BY_NAMES = "The capture has no operators for these kernels, so this finding goes by their names"


def waste_claim(
    facts: Facts, work: Workload, saving: Saving, *, title: str, message: str, fix: str, evidence: Evidence
) -> Claim | None:
    """None if the fix would win nothing."""
    gain = gain_of(saving, work, facts.losses)
    if gain.kernel_ms + gain.idle_ms <= 0:
        return None
    if layers := work.main_layers(saving.ms):
        message += f" The most is lost in {', '.join(map(code, layers))}."
        evidence |= {"layers": ", ".join(layers)}
    lost_ms = gain.kernel_ms + gain.idle_ms
    if gain.idle_ms > lost_ms / 5:
        message += f" With less to launch, it also wins {facts.time(gain.idle_ms)} of `launch-bound`'s idle time."
    return Claim(title=title, lost_ms=lost_ms, message=message, fix=fix, evidence=evidence, saving=saving)


def time_in(facts: Facts, work: Workload, rows: pd.Series[bool]) -> tuple[str, Evidence]:
    """Some kernels' time and its share, in words and as evidence."""
    time = float(work.ms[rows].sum())
    share = pct(time, work.ms.sum()) or 0
    evidence: Evidence = {
        "kernel_ms": time,
        "kernel_time_pct": share,
        "kernel": work.longest_kernel(work.ms[rows]).short_name,
    }
    return f"{facts.time(time)}, or {share:.0f}% of kernel time", evidence


def longest_in(work: Workload, rows: pd.Series[bool]) -> tuple[str, Evidence]:
    """A sentence on the operator, or else the kernel, that has the most of some kernels' time."""
    operator = work.longest_operator(work.ms[rows])
    if operator is None or not operator.shapes:
        return f"The longest is {code(work.longest_kernel(work.ms[rows]).short_name)}.", {}
    shapes = shapes_of(operator)
    inputs = " ".join([*filter(None, operator.dtypes[:1]), shapes])
    return f"The longest is {code(operator.name)} on {code(inputs)}.", {"operator": operator.name, "shapes": shapes}


def shapes_of(operator: Operator) -> str:
    return ", ".join(str(list(shape)) for shape in operator.shapes[:4])
