"""Choosing where live counters come from: NVML's GPM, or else the user's dcgm-exporter."""

from __future__ import annotations

import functools
from typing import Protocol

from stepsight.live import nvml
from stepsight.live.gpus import Gpu
from stepsight.live.reading import Activity
from stepsight.system.messages import Warner, say


class Source(Protocol):
    """Where readings come from. Only the thread of `Counters` calls it."""

    def poll(self) -> None:
        """Called several times a second."""

    def take(self) -> dict[str, Activity]:
        """Each GPU's means since the last call."""

    def close(self) -> None: ...


@functools.cache
def say_once(text: str) -> None:
    say(text)


class Sources:
    """Opens the best source for the job's GPUs. Unless it is `quiet`, it says once why there is none."""

    def __init__(self, dcgm_url: str | None, warner: Warner, quiet: bool) -> None:
        """Call on the job's thread. A worker that was forked during another thread's import could deadlock."""
        self._url, self._warner, self._quiet = dcgm_url, warner, quiet
        self._nvml = nvml.load()
        self.possible = bool(self._nvml or dcgm_url)
        if dcgm_url:
            from stepsight.live.dcgm.exporter import ExporterSource

            self._exporter = ExporterSource

    def open(self, gpus: list[Gpu]) -> Source | None:
        places = [nvml.locate(self._nvml, gpu) for gpu in gpus]
        source: Source | None = None
        why = f"{gpus[0].name or 'the GPU'} has no performance metrics in NVML (GPM), which need Hopper or later"
        if all(nvml.has_gpm(self._nvml, place.card) for place in places):
            try:
                source = nvml.GpmSource(self._nvml, places)
            except self._nvml.NVMLError as error:
                why = f"NVML gives no GPM sample here ({error})"
        if source is None and self._url:
            source = self._exporter(self._url, places, self._warner)
        if source is None:
            self._explain(f"{why}. For tensor and SM activity, set dcgm_url to this node's dcgm-exporter")
        elif not self._quiet and (unknown := next((gpu for gpu in gpus if gpu.flops_per_cycle is None), None)):
            say_once(f"live counters have no TFLOP/s estimate: the peak of {unknown.name or 'this GPU'} is not known.")
        return source

    def explain_no_gpu(self) -> None:
        """A job on the CPU hears of it only if it asked for counters."""
        if self._url:
            self._explain("the job used no GPU")

    def _explain(self, why: str) -> None:
        if not self._quiet:
            say_once(f"no live counters: {why}.")
