"""The finding about CUDA graphs whose kernels the capture hides."""

from __future__ import annotations

from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.summary.figures import Evidence


def opaque_graphs(facts: Facts) -> Claim | None:
    counted, losses = facts.counted, facts.losses
    if counted is None or losses is None:
        return None
    if graph_ms := facts.summary.gpu.graph_ms:
        message = (
            f"CUDA graphs take {facts.time(graph_ms)}, and each was traced as one block, so their kernels are unknown."
        )
        fix = "Record with `stepsight run -- python ...`, or give nsys `--cuda-graph-trace=node`."
        evidence: Evidence = {"graph_ms": graph_ms, "hidden_ms": graph_ms / len(facts.summary.gpu.devices)}
    elif losses.unseen_ms >= 0.02 * losses.unprofiled_ms > 0 and counted.launches["graph"].any():
        message = (
            f"For {facts.time(losses.unseen_ms)} the CPU or launched kernels wait for a GPU that shows no work. The "
            "job launches CUDA graphs, and some of their kernels seem to be missing from the capture."
        )
        fix = "Record with `stepsight run -- python ...`, or with a newer torch."
        evidence = {"unseen_ms": losses.unseen_ms, "hidden_ms": losses.unseen_ms}
    else:
        return None
    title = "CUDA graphs hide their kernels"
    return Claim(title=title, lost_ms=0, message=message, fix=fix, evidence=evidence, always_shown=True)


RULES = [Rule("opaque-graphs", opaque_graphs)]
