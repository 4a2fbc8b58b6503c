"""The line of Python at which the job waits for the GPU."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from stepsight.analysis.findings.host_time import waits_of
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.intervals import contains, covering


def waiting_line(facts: Facts) -> str | None:
    """The line that was sampled most often during a wait, in the window's detail or else in the counted steps."""
    capture, scope = facts.capture, facts.scope
    if capture is None or scope is None or (detail := scope.detail) is None or detail.lines.empty:
        return None
    if len(detail.ranges):
        scope = replace(scope, window=covering(detail.ranges), step_ranges=None, host_window={})
    in_waits = []
    for _, lines in detail.lines.groupby("process"):
        waits = waits_of(capture, scope, int(lines["process"].iloc[0]))
        in_waits.append(lines.loc[contains(covering(waits[~waits["bulk_pageable"]]), lines["start"]), "name"])
    return next(iter(pd.concat(in_waits).mode()), None)
