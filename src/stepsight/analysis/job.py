"""How the job is set up, as its window recorded that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

from stepsight import markers
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture

Framework = Literal["lightning", "transformers", "loop", "serving"]


@dataclass(frozen=True)
class Job:
    """What advice is written for. A capture that stepsight didn't record says none of it."""

    recorded: dict[str, str] = field(default_factory=dict)  # Every fact in the window's `markers.JOB` mark.
    framework: Framework | None = None  # Whose front end marked the steps.
    # Each of these is None where it is not known.
    is_compiled: bool | None = None  # Whether `torch.compile` runs any of the model.
    optimizer: str | None = None  # Its class's name.
    vocabulary: int | None = None  # The rows of the model's largest embedding.

    @property
    def is_serving(self) -> bool:
        return self.framework == "serving"


def job_of(capture: Capture, scope: Scope) -> Job:
    own = capture.ranges[capture.ranges["own"] & capture.ranges["process"].isin(scope.host)]
    marks = own.sort_values("start", kind="stable")["name"].unique()
    facts = markers.window_facts(next((mark for mark in marks if mark.partition(" ")[0] == markers.JOB), ""))
    framework = next((each for each in get_args(Framework) if each == facts.get("framework")), None)
    return Job(recorded=facts, framework="serving" if scope.calls is not None else framework)
