"""`PauseRecorder`: what one window learns of the collector, the compiler and the GPU's clock."""

from __future__ import annotations

import gc
import time
from collections.abc import Mapping
from typing import Any

from stepsight import markers
from stepsight.capture import gpu_memory, ranges
from stepsight.capture.pauses.collector import CollectorWatch
from stepsight.capture.pauses.compiler import BaselineSteps, compiler_marks
from stepsight.live.clocks import ClockWatch
from stepsight.system.messages import attempt_quietly


class PauseRecorder:
    """Watches a window's timed steps, and marks what it saw as the window closes.

    Nothing is marked as it happens, since a collection can strike on any thread, and inside the profiler's own calls.
    A failure here costs the window only what was being recorded.
    """

    def __init__(self, window_facts: Mapping[str, Any]) -> None:
        """Make it before the tool starts. `window_facts` say when the baseline was, if there is one."""
        self._baseline: BaselineSteps | None = None
        if steps := window_facts.get("baseline_count"):
            end = round(window_facts["baseline_ended_s"] * 1e9)
            self._baseline = BaselineSteps(end - round(window_facts["baseline_ms"] * steps * 1e6), end, steps)
        self._collector = CollectorWatch()
        self._clocks: ClockWatch | None = None
        self._retries_before = 0
        with attempt_quietly("read the allocator's retries"):
            self._retries_before = gpu_memory.retries()
        with attempt_quietly("find the job's GPUs in NVML"):
            self._clocks = ClockWatch()

    def start(self) -> None:
        self._collector.start()
        if self._clocks is not None:
            with attempt_quietly("watch the GPU's clock"):
                self._clocks.start()

    def stop(self) -> None:
        self._collector.stop()
        if self._clocks is not None:
            self._clocks.stop()

    def leave_to_parent(self) -> None:
        self._collector.stop()

    def mark(self) -> None:
        ranges.mark(markers.NOW)
        now_ns = time.perf_counter_ns()
        for action, texts in (
            ("mark the collections", self._collector.marks(now_ns)),
            ("mark what was compiled", compiler_marks(now_ns, self._baseline)),
            ("mark the GPU's clock", self._clocks.marks() if self._clocks else ()),
        ):
            with attempt_quietly(action):
                for text in texts:
                    ranges.mark(text)

    def facts(self) -> dict[str, object]:
        return {
            "window_retries": gpu_memory.retries() - self._retries_before or None,
            "gc_threshold": gc.get_threshold()[0],
        }
