"""Choosing where live counters come from: NVML's GPM, or else the user's dcgm-exporter."""

from __future__ import annotations

import functools
from typing import Protocol

from stepsight.live import nvml
from stepsight.live.gpus import Gpu
from stepsight.live.reading import Activity
from stepsight.system.messages import Warner, say


class Source(Protocol):
    def poll(self) -> None:
        """Called several times a second."""

    def take(self) -> dict[str, Activity]:
        """Each GPU's means since the last call."""

    def close(self) -> None: ...


@functools.cache
def say_once(text: str) -> None:
    say(text)


class Sources:
    def __init__(self, dcgm_url: str | None, warner: Warner, quiet: bool) -> None:
        """Call on the job's thread. A worker that was forked during another thread's import could deadlock."""
        self._url, self._warner, self._quiet = dcgm_url, warner, quiet
        self._nvml = nvml.load()
        if dcgm_url:
            from stepsight.live.dcgm.exporter import ExporterSource

            self._exporter = ExporterSource

    @property
    def possible(self) -> bool:
        return bool(self._nvml or self._url)

    def open(self, gpus: list[Gpu]) -> Source | None:
        places = [nvml.locate(self._nvml, gpu) for gpu in gpus]
        why = f"{gpus[0].name or 'the GPU'} has no GPM, which came with Hopper"
        if all(nvml.has_gpm(self._nvml, place.card) for place in places):
            try:
                return self._explain_estimate(nvml.GpmSource(self._nvml, places), gpus)
            except self._nvml.NVMLError as error:
                why = f"NVML gives no GPM sample here ({error})"
        if self._url:
            return self._explain_estimate(self._exporter(self._url, places, self._warner), gpus)
        self.explain(f"{why}. Set dcgm_url to this node's dcgm-exporter")
        return None

    def explain(self, why: str) -> None:
        if not self._quiet:
            say_once(f"no live counters: {why}.")

    def _explain_estimate(self, source: Source, gpus: list[Gpu]) -> Source:
        if not self._quiet and (unknown := next((gpu for gpu in gpus if gpu.flops_per_cycle is None), None)):
            say_once(f"live counters have no TFLOP/s estimate: the peak of {unknown.name or 'this GPU'} is not known.")
        return source
