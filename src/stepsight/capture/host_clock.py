"""CPU times alone, as a Chrome trace, for when no GPU profiler can run."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import msgspec

from stepsight.capture import ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.files import write_atomically


class HostClockBackend(Backend):
    """Times stepsight's ranges on Python's clock. `why` is the summary's note on why no profiler was used."""

    sees_gpu = False

    def __init__(self, why: str) -> None:
        self._why = why
        self._events: list[dict[str, Any]] = []

    def start(self, folder: Path) -> None:
        self._file = folder / "host.trace.json"
        ranges.recorder = self._begin

    def _begin(self, label: str) -> ranges.Closer:
        start = time.perf_counter_ns()

        def close() -> None:
            span = {"ts": start / 1000, "dur": (time.perf_counter_ns() - start) / 1000}
            self._events.append({"ph": "X", "cat": "user_annotation", "name": label, "pid": 0, "tid": 0, **span})

        return close

    def stop(self) -> Recorded:
        ranges.recorder = None
        trace = msgspec.json.encode({"stepsightTool": "host", "traceEvents": self._events})
        write_atomically(self._file, lambda file: file.write_bytes(trace))
        return Recorded(self._file, [self._why])
