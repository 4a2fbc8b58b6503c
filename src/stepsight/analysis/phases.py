"""Host and GPU time by phase. GPU work belongs to the range in which it was launched."""

from __future__ import annotations

import pandas as pd

from stepsight.analysis.intervals import covering, intersect, length
from stepsight.analysis.steps import Scope, launched_in
from stepsight.analysis.units import duration, ms
from stepsight.markers import PHASES
from stepsight.summary.figures import Phase

MAX_PHASES = 200


def phase_names(ranges: pd.DataFrame, notes: list[str]) -> list[str]:
    by_time = (ranges["end"] - ranges["start"]).groupby(ranges["name"]).sum().sort_values(ascending=False).index
    names = [name for name in PHASES if name in by_time] + [name for name in by_time if name not in PHASES]
    if len(names) > MAX_PHASES:
        notes.append(f"Only the {MAX_PHASES} longest of {len(names)} range names are listed as phases.")
    return names[:MAX_PHASES]


def phase_figures(scope: Scope, has_gpu: bool, notes: list[str]) -> dict[str, Phase]:
    ranges = scope.counted.ranges
    if not len(scope.window):
        return {}
    first = min((spans[0, 0] for spans in scope.host.values() if len(spans)), default=scope.window[0, 0])
    ranges = ranges[
        ranges["process"].isin(scope.host) & (ranges["end"] > first) & (ranges["start"] < scope.window[-1, 1])
    ]
    columns = ["process", "launched", "start", "end"]
    kernels = pd.concat([scope.counted.kernels[columns], scope.counted.graphs[columns]])
    copies = scope.counted.copies[columns]
    groups = ranges.groupby("name")
    phases = {}
    for name in phase_names(ranges, notes):
        own = groups.get_group(name)
        spans = {
            process: intersect(covering(own[own["process"] == process]), scope.host[process])
            for process in own["process"].unique()
        }
        if any(map(len, spans.values())):
            host = sum(length(scope.in_host_window(process, each)) for process, each in spans.items())
            gpu_ms, copy_ms = (ms(duration(w[launched_in(w, spans)])) if has_gpu else None for w in (kernels, copies))
            phases[name] = Phase(host_ms=ms(host / len(spans)), gpu_ms=gpu_ms, copy_ms=copy_ms)
    return phases
