"""The timeline of one typical step."""

from __future__ import annotations

from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.timeline import Timeline


def timeline_of(capture: Capture, scope: Scope, summary: Summary) -> Timeline | None:
    return None
