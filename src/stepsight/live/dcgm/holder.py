"""Whether DCGM may hold the GPU's counters, which Nsight needs for itself. This only looks at local processes."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_ENGINE, _EXPORTER = "nv-hostengine", "dcgm-exporter"
_REMEDIES = {
    _ENGINE: "Run `dcgmi profile --pause` before a capture, and `dcgmi profile --resume` after it.",
    _EXPORTER: (
        "An exporter that is a client of nv-hostengine is paused with `dcgmi profile --pause`, and resumed with "
        "`dcgmi profile --resume`. One with its own engine, the default, can't be paused with dcgmi: stop its "
        "container or service for the capture (`docker compose stop dcgm-exporter`), and start it again after."
    ),
}


class Holder(NamedTuple):
    """A DCGM process that may hold the counters."""

    program: str
    pid: int
    profiling: bool  # Seen to have loaded DCGM's profiling module. Only its owner and root can see that.


def find_holders() -> list[Holder]:
    holders = []
    for process in psutil.process_iter(["name", "cmdline", "status"]):
        names = (process.info["name"], *map(os.path.basename, (process.info["cmdline"] or [])[:1]))
        program = next((name for name in names if name in _REMEDIES), None)
        if program and process.info["status"] != psutil.STATUS_ZOMBIE:
            holders.append(Holder(program, process.pid, _has_profiling_module(process.pid)))
    return holders


def describe(holders: list[Holder]) -> str:
    running = ", ".join(f"{holder.program} (process {holder.pid})" for holder in holders)
    if any(holder.profiling for holder in holders):
        return f"Running: {running}, with DCGM's profiling module loaded. It probably holds the counters."
    return f"Running: {running}. It may hold the counters, if it watches profiling fields."


def remedy(holders: list[Holder]) -> str:
    how = _REMEDIES[_EXPORTER if any(holder.program == _EXPORTER for holder in holders) else _ENGINE]
    return f"{how} That leaves a gap in everyone's DCGM figures, so stepsight never does it."


def _has_profiling_module(pid: int) -> bool:
    with suppress(OSError):
        return b"libdcgmmoduleprofiling" in Path(f"/proc/{pid}/maps").read_bytes()
    return False
