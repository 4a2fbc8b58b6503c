"""The finding about torch.compile: compiling again after warm-up, giving up on a function, and graph breaks."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from stepsight import markers
from stepsight.analysis.advice import pauses as advice
from stepsight.analysis.findings.pause_marks import marks_of
from stepsight.analysis.findings.pauses import COMPILING, Pauses, in_steps
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.units import duration, ms
from stepsight.summary.figures import Evidence
from stepsight.summary.formats import as_time

MANY_BREAKS = 5
_IDLE_SHARE = 0.1  # Of the step. Fewer breaks are worth a finding only where the GPU waits this long for launches.


def recompilation(facts: Facts) -> Claim | None:
    """Only time spent compiling is measured. The other two cases are shown with no gain."""
    if facts.capture is None or (pauses := facts.pauses) is None:
        return None
    marks = marks_of(facts.capture, pauses.scope, markers.GRAPH_BREAK)
    breaks = {mark.text("line") or "": mark.text("reason") or "" for mark in marks}
    claim = _compiling_again(facts, pauses) or _given_up(facts, pauses.recompilations)
    if not breaks:
        return claim
    line, reason = next(iter(breaks.items()))
    places = "1 place," if len(breaks) == 1 else f"{len(breaks)} places, first"
    why = "a branch on a tensor's value" if reason.startswith("generic_jump") else code(reason)
    message = f"The compiled graph breaks in {places} at {code(line)}, for {why}."
    if claim is not None:
        claim.evidence["graph_breaks"] = len(breaks)
        return replace(claim, message=f"{claim.message} {message}")
    losses = facts.losses
    if losses is not None and losses.launch_ms < _IDLE_SHARE * losses.unprofiled_ms and len(breaks) < MANY_BREAKS:
        return None
    return Claim(
        title="torch.compile's graph is broken into parts",
        lost_ms=0,
        message=f"{message} Each break goes back to Python and ends a fusion. What that costs is not measured.",
        fix=advice.mend_graph(),
        evidence={"graph_breaks": len(breaks), "line": line, "reason": reason},
        always_shown=True,
    )


def _compiling_again(facts: Facts, pauses: Pauses) -> Claim | None:
    every = pauses.recompilations
    timed, before = in_steps(every, pauses.scope), every[every["baseline_step_ms"] > 0]
    recent = pd.concat([before, timed])
    recent = recent[~recent["function"].isin(every.loc[every["gave_up"], "function"])]  # Those are compiled no more.
    if not recent["reason"].count():  # The rest is later work on a graph, such as recording it as a CUDA graph.
        return None
    processes = len(pauses.scope.host)
    evidence: Evidence = {}
    parts = []
    for key, where, rows in (("", "in the window", timed), ("baseline_", "in the steps just before it", before)):
        count, spent_ms = round(rows["reason"].count() / processes), ms(duration(rows) / processes)
        evidence |= {f"{key}recompilations": count, f"{key}compile_ms": spent_ms}
        parts.append(f"{count} time{'' if count == 1 else 's'} {where}" + (f" ({as_time(spent_ms)})" if count else ""))
    has_baseline = bool(pauses.scope.steps.baseline_ms)
    message = f"`torch.compile` compiled again {' and '.join(parts) if has_baseline else parts[0]}."
    culprit, reason = _culprit(recent, evidence)
    message += culprit
    gain_ms = facts.paused_ms(COMPILING)
    if timed.empty and before.groupby(["process", "function"])["reason"].count().to_numpy().max(initial=0) < 2:
        gain_ms = 0
        message += " That may be the end of warm-up. It makes the unprofiled step look slow, so raise `skip`."
    elif has_baseline and before.empty:
        message += (
            " The unprofiled steps did not recompile, so how often it happens is not known, and no gain is estimated."
        )
    return Claim(
        title="torch.compile compiles again after warm-up",
        lost_ms=gain_ms,
        message=message,
        fix=advice.compile_once(facts.job, reason),
        evidence=evidence,
        always_shown=True,
    )


def _given_up(facts: Facts, recompilations: pd.DataFrame) -> Claim | None:
    if (rows := recompilations[recompilations["gave_up"]]).empty:
        return None
    evidence: Evidence = {"functions_at_limit": len(rows.drop_duplicates("function"))}
    culprit, reason = _culprit(rows, evidence)
    return Claim(
        title="torch.compile has given up on a function",
        lost_ms=0,
        message=f"A function was compiled so often that it reached the recompile limit.{culprit} Inputs that it has "
        "not been compiled for now run uncompiled. What that costs is not measured.",
        fix=advice.compile_once(facts.job, reason),
        evidence=evidence,
        always_shown=True,
    )


def _culprit(rows: pd.DataFrame, evidence: Evidence) -> tuple[str, str | None]:
    """Sentences on the function that took longest, with a space before each, and its reason. Both go in `evidence`."""
    by_function = (rows["end"] - rows["start"]).groupby(rows["function"]).sum()
    if by_function.empty:
        return "", None
    evidence["line"] = function = str(by_function.idxmax())
    text = f" The function is at {code(function)}."
    reasons = rows[rows["function"] == function].sort_values("start")["reason"].dropna()
    if reasons.empty:
        return text, None
    evidence["reason"] = reason = str(reasons.iloc[-1])
    return f"{text} The guard that failed is {code(reason)}.", reason


RULES = [Rule("recompilation", recompilation, cause="pause")]
