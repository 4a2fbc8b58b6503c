"""How the job is set up, as its window recorded that."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepsight import markers
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture


@dataclass(frozen=True)
class Job:
    """What advice is written for. A capture that stepsight didn't record says none of it."""

    recorded: dict[str, str] = field(default_factory=dict)  # Every fact in the window's `markers.JOB` mark.
    is_serving: bool = False


def job_of(capture: Capture, scope: Scope) -> Job:
    own = capture.ranges[capture.ranges["own"] & capture.ranges["process"].isin(scope.host)]
    marks = own.sort_values("start", kind="stable")["name"].unique()
    facts = markers.window_facts(next((mark for mark in marks if mark.partition(" ")[0] == markers.JOB), ""))
    return Job(recorded=facts, is_serving=scope.calls is not None)
