"""`.ncu-rep` files: through NVIDIA's ncu-report, or ncu's importer where that is missing or can't read the file."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError
from stepsight.readers.ncu import extract, log, metrics
from stepsight.readers.ncu.importer import import_report
from stepsight.readers.ncu.launches import Counters, Launch
from stepsight.summary.figures import Advice
from stepsight.system.progress import Progress
from stepsight.system.tools import own_python_path

MAX_PROCESS_BYTES = 700 * 2**20

_OPTIMIZATION, _WARNING = 2, 3  # Kinds of rule message. Reports before 2023 give their advice as warnings.
_SCOPES = {1: "local", 2: "global"}
_MARKUP = re.compile(r"@section:\w+:([^@]*)@|@url:([^@]*?):https?://[^@]*@")


def read_report(path: Path) -> Counters:
    counters = _through_library(path) if find_spec("ncu_report") else None
    if counters is None:
        counters = import_report(path)
    if not counters.launches:
        raise StepsightError(f"it holds no whole launch. Either it is cut short or damaged, or {log.NO_LAUNCHES}")
    return counters


def _through_library(path: Path) -> Counters | None:
    """None if the library did not load, or crashed."""
    counters, done, total, unreadable = Counters(), 0, 1, 0
    env = {**os.environ, "PYTHONPATH": own_python_path()}
    with Progress("reading") as progress:
        while done < total:
            arguments = (path.absolute(), done, MAX_PROCESS_BYTES, metrics.USED.pattern)
            command = [sys.executable, extract.__file__, *map(str, arguments)]
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
                assert reader.stdout is not None
                before = done
                try:
                    total = int(reader.stdout.readline())
                    for line in reader.stdout:
                        if (found := json.loads(line)) is None:
                            unreadable += 1
                        else:
                            _add(counters, found)
                        done += 1
                        progress.update(done, total)
                except ValueError:
                    return None
            if reader.returncode or before == done < total:
                return None
    if unreadable:
        counters.notes.append(f"The report is cut short or damaged ({unreadable} unreadable): {log.INTERRUPTED}")
    return counters


def _add(counters: Counters, found: dict[str, Any]) -> None:
    sizes, (device, major, minor) = found["sizes"], found["device"]
    launch = Launch(found["name"], device=device, metrics=found["metrics"])
    if all(sizes):
        launch.grid, launch.block = list(map(int, sizes[:3])), list(map(int, sizes[3:]))
    if major:
        launch.capability = (int(major), int(minor or 0))
    for rule in found["rules"]:
        message = _MARKUP.sub(lambda link: link[1] or link[2] or "", rule["message"]).strip()
        scope, speedup = _SCOPES.get(rule["scope"]), rule["speedup"]
        speedup = round(speedup, 2) if scope and speedup is not None and math.isfinite(speedup) else None
        advice = Advice(rule["rule"], title=rule["title"], message=message, speedup_pct=speedup, speedup_scope=scope)
        launch.add_rule(advice, actionable=rule["kind"] in (_OPTIMIZATION, _WARNING))
    for file, line, text, samples in found["samples"]:
        counters.samples[launch.name][file, line, text] += samples
    counters.launches.append(launch)
