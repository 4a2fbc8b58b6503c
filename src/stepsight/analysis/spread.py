"""Figures of single steps, from which a comparison tells noise from change."""

from __future__ import annotations

from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.spread import Spread


def spread_of(capture: Capture, scope: Scope, summary: Summary) -> Spread | None:
    return None
