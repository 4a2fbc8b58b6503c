"""Sets what stepsight says of each saved capture beside the measured times. It needs no GPU, and no torch."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import stepsight
from benchmarks.models.catalog import ALL_FIXES, AS_WRITTEN, MODELS

TIMES_FILE = "times.json"
LARGE_GAIN = 0.1  # Of the step.


@dataclass
class Outcome:
    """One model's figures, in ms per step. Gains are by finding id, and `predicted` is in stepsight's order."""

    model: str
    tuned: bool
    step_ms: float | None = None
    all_fixes_ms: float | None = None
    attainable_ms: float | None = None
    measured: dict[str, float] = field(default_factory=dict)
    predicted: dict[str, float] | None = None  # None where there is no summary.
    failures: list[str] = field(default_factory=list)

    @property
    def top_finding_holds(self) -> bool:
        """Whether its fix wins at least half of what the best fix wins."""
        top = next(iter(self.predicted or {}), None)
        return top in self.measured and self.measured[top] >= max(self.measured.values()) / 2 > 0

    def errors_of_large_gains(self) -> dict[str, float]:
        """Each as a share of the measured gain. A fix that stepsight didn't name is off by all of it."""
        return {
            fix: abs((self.predicted or {}).get(fix, 0) - gain) / gain
            for fix, gain in self.measured.items()
            if gain >= LARGE_GAIN * self.step_ms
        }


def load(out: Path) -> tuple[str, list[Outcome]]:
    """The device's name, and the models' outcomes. Each capture is summarized anew."""
    times = json.loads((out / TIMES_FILE).read_text())
    return times["device"], [_outcome(model, results, out / model) for model, results in times["models"].items()]


def _outcome(model: str, results: dict[str, Any], folder: Path) -> Outcome:
    fixes = MODELS[model].fixes
    outcome = Outcome(model, tuned=not fixes)
    outcome.failures = [f"{name}: {result['error']}" for name, result in results.items() if "error" in result]
    step_ms = {name: median(result["rounds_ms"]) for name, result in results.items() if "rounds_ms" in result}
    if AS_WRITTEN not in step_ms:
        return outcome
    outcome.step_ms = step_ms[AS_WRITTEN]
    outcome.all_fixes_ms = step_ms.get(fixes[0] if len(fixes) == 1 else ALL_FIXES)
    outcome.measured = {fix: outcome.step_ms - step_ms[fix] for fix in fixes if fix in step_ms}
    try:
        summary = json.loads(stepsight.summarize(latest_capture(folder)).to_json())
    except stepsight.StepsightError as error:
        outcome.failures.append(f"window: {error}")
    else:
        outcome.predicted = {each["id"]: each["lost_ms"] / summary["steps"]["count"] for each in summary["findings"]}
        outcome.attainable_ms = summary.get("attainable_step_ms")
    return outcome


def latest_capture(folder: Path) -> Path:
    captures = sorted(folder.glob("*/*.pt.trace.json*"))
    if not captures:
        raise stepsight.StepsightError(f"none was recorded. The logs in {folder.name}/ say why.")
    return captures[-1]
