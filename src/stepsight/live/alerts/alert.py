"""`Alert`: what the user is told when a run stalls or turns slow."""

from __future__ import annotations

from typing import NamedTuple

STALLED, SLOW = "The run has stalled", "The run has turned slow"


class Alert(NamedTuple):
    """Its `title` is `STALLED` or `SLOW`, and its `text` gives the step, the figures and the cause."""

    title: str
    text: str
