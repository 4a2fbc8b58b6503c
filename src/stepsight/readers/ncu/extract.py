"""Prints a report's launches as JSON lines, through NVIDIA's ncu-report. It runs as a bare script, to start quickly.

The library keeps all that it has parsed, at over ten times its size in the file, and a damaged file can crash it. So
it has a process of its own, which ends when it has grown large, for another to go on.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from typing import Any

_MAX_LINE = 200
_SIZES = [f"launch__{kind}_dim_{axis}" for kind in ("grid", "block") for axis in "xyz"]
_DEVICE = [
    f"device__attribute_{name}" for name in ("display_name", "compute_capability_major", "compute_capability_minor")
]


def _launch(action: Any, used: re.Pattern[str]) -> dict[str, Any] | None:
    name = action.name(action.NameBase_DEMANGLED) or action.name()
    names = action.metric_names()
    if not name or not names:
        return None
    is_kernel = action.workload_type() == action.WorkloadType_KERNEL  # A range has the sizes of its last launch.
    values = {each: _value(action, each) for each in names if used.fullmatch(each)}
    return {
        "name": name,
        "sizes": [_value(action, each) if is_kernel else None for each in _SIZES],
        "device": [_value(action, each) for each in _DEVICE],
        "metrics": {each: value for each, value in values.items() if isinstance(value, int | float)},
        "rules": [_rule(rule) for rule in action.rule_results_as_dicts() if "rule_message" in rule],
        "samples": _samples(action),
    }


def _value(action: Any, name: str) -> Any:
    metric = action.metric_by_name(name)
    value = None if metric is None else metric.value()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rule(rule: dict[str, Any]) -> dict[str, Any]:
    message, speedup = rule["rule_message"], rule.get("speedup_estimation", {})
    return {
        "rule": rule["rule_identifier"],
        "title": message.get("title") or None,
        "message": message.get("message", ""),
        "kind": int(message.get("type", 0)),
        "speedup": speedup.get("speedup"),
        "scope": int(speedup.get("type", 0)),
    }


def _samples(action: Any) -> list[list[Any]]:
    """Warp samples by source line. That takes SourceCounters, imported SASS and a kernel built with line numbers."""
    metric = action.metric_by_name("smsp__pcsamp_sample_count")
    if metric is None or not metric.has_correlation_ids():
        return []
    addresses, lines = metric.correlation_ids(), Counter[tuple[str, int]]()
    for index in range(metric.num_instances()):
        if (samples := metric.as_uint64(index)) and (where := action.source_info(addresses.as_uint64(index))):
            lines[where.file_name(), where.line()] += samples
    files = {name: text.split("\n") for name, text in action.source_files().items()} if lines else {}
    return [
        [file, line, "".join(files.get(file, [])[line - 1 : line]).strip()[:_MAX_LINE] or None, samples]
        for (file, line), samples in lines.items()
    ]


def main(path: str, first: int, max_bytes: int, used: re.Pattern[str]) -> None:
    """The first line is the number of launches. One that can't be read is null."""
    import ncu_report
    import psutil

    report = ncu_report.load_report(path)
    places = [
        (stream, index) for stream in map(report.range_by_idx, range(len(report))) for index in range(len(stream))
    ]
    print(len(places), flush=True)
    process = psutil.Process()
    for stream, index in places[first:]:
        print(json.dumps(_launch(stream.action_by_idx(index), used)), flush=True)
        if process.memory_info().rss > max_bytes:
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), re.compile(sys.argv[4]))
