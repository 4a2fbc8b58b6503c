"""The user's own nsys or ncu, which the window triggers through cudaProfilerStart and cudaProfilerStop."""

from __future__ import annotations

import os
from pathlib import Path

from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend
from stepsight.config.launch import Launch
from stepsight.system.messages import Warner, say

FORKED_UNDER_NSYS = (
    "This process was forked, and nsys doesn't follow a fork, so the process records its own window. For nsys, start "
    "workers with spawn, as ddp, ddp_spawn and `uvicorn --workers` do."
)
_SIGNS = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "CUDA_INJECTION64_PATH")


def tool_attached(launch: Launch) -> bool:
    """Whether nsys or ncu is attached to this process, whoever started it."""
    return any(os.environ.get(name) for name in _SIGNS) and not launch.forked_under_nsys


class ExternalBackend(Backend):
    """Only switches the user's tool on and off. That tool writes its own report."""

    makes_file = False
    add_line = staticmethod(ranges.mark_line)

    def __init__(self, warner: Warner) -> None:
        self._warner = warner
        self._started = False

    def start(self, folder: Path) -> None:
        self._started = device.set_profiling(True)
        if not self._started:
            self._warner.warn("the job has not started CUDA, so the window can't call cudaProfilerStart.")

    def stop(self) -> None:
        say("the profiler that you started records the window. To read its report, run: stepsight summarize REPORT")
        if self._started:
            device.set_profiling(False)
