"""The user's own nsys or ncu, which the window triggers through cudaProfilerStart and cudaProfilerStop."""

from __future__ import annotations

import os
from pathlib import Path

from stepsight.capture import device
from stepsight.capture.backend import Backend
from stepsight.messages import Warner, say

_SIGNS = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "CUDA_INJECTION64_PATH")


def tool_attached() -> bool:
    return any(os.environ.get(name) for name in _SIGNS)


class ExternalBackend(Backend):
    makes_file = False

    def __init__(self, warner: Warner) -> None:
        self._warner = warner
        self._gpu = next(iter(device.in_use()), None)

    def start(self, folder: Path) -> None:
        if self._gpu is None:
            self._warner.warn("the job has not started CUDA, so the window can't call cudaProfilerStart.")
            return
        with device.cuda().device(self._gpu):
            device.cuda().profiler.start()

    def stop(self) -> None:
        say("your own profiler holds the window. For an nsys report, run: stepsight summarize REPORT")
        if self._gpu is not None:
            with device.cuda().device(self._gpu):
                device.cuda().profiler.stop()
