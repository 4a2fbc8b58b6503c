"""The finding about Python's garbage collector."""

from __future__ import annotations

from stepsight.analysis.advice import pauses as advice
from stepsight.analysis.findings.pauses import AUTOMATIC_GC, EXPLICIT_GC
from stepsight.analysis.findings.rule import Claim, Facts, Rule, code
from stepsight.analysis.units import duration, ms
from stepsight.summary.figures import Evidence
from stepsight.summary.formats import as_time


def gc_pause(facts: Facts) -> Claim | None:
    """Calls of `gc.collect()` and automatic collections have different fixes, so it is about the costlier."""
    if (pauses := facts.pauses) is None or pauses.collections.empty:
        return None
    kind = max(EXPLICIT_GC, AUTOMATIC_GC, key=facts.paused_ms)
    rows = pauses.collections[pauses.collections["explicit"] == (kind == EXPLICIT_GC)]
    if rows.empty:
        return None
    processes, lasted = len(pauses.scope.host), rows["end"] - rows["start"]
    count, gc_ms, gain_ms = len(rows) / processes, ms(duration(rows) / processes), facts.paused_ms(kind)
    evidence: Evidence = {"collections": count, "gc_ms": gc_ms, "longest_ms": ms(lasted.max())}
    cost = f"{facts.count(count, 'time')}, and stops the job for {facts.time(gc_ms)}"
    by_line = lasted.groupby(rows["line"]).sum()
    if kind == EXPLICIT_GC:
        title, fix = "The step calls the garbage collector", advice.stop_collecting(facts.job)
        message = f"`gc.collect()` is called {cost}."
        if len(by_line):
            evidence["line"] = line = str(by_line.idxmax())
            message += f" {'The call is' if len(by_line) == 1 else 'The costliest call is'} at {code(line)}."
    else:
        title, fix = "Python's garbage collector stops the job", advice.collect_less(facts.job)
        message = f"Python collects garbage by itself {cost}. The longest pause is {as_time(ms(lasted.max()))}."
        if by_line.max() > lasted.sum() / 2 and (rows["line"] == by_line.idxmax()).sum() > 1:
            evidence["line"] = line = str(by_line.idxmax())
            message += f" Most of that is set off by objects that are made at {code(line)}."
    if gain_ms < 0.8 * gc_ms:
        message += " The gain counts only the part that delays an unprofiled step."
    return Claim(title=title, lost_ms=gain_ms, message=message, fix=fix, evidence=evidence)


RULES = [Rule("gc-pause", gc_pause, cause="pause")]
