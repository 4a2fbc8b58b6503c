"""NVML: where a GPU or a MIG instance sits, and the counters of its GPM, which Hopper and later have."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

from stepsight.live.gpus import Gpu
from stepsight.live.reading import Activity

_METRICS = ("ANY_TENSOR_UTIL", "SM_UTIL", "DRAM_BW_UTIL", "PCIE_RX_PER_SEC", "PCIE_TX_PER_SEC")
_GB_PER_MIB = 2**20 / 1e9
_REFRESH_S = 0.1  # NVML asks for more than this between two samples.


class Place(NamedTuple):
    """Where a GPU or a MIG instance is, in the terms of NVML and DCGM. A card is the whole physical GPU."""

    gpu: Gpu
    label: str  # The UUID that nvidia-smi -L shows.
    card_uuid: str
    instance: int | None = None  # The MIG GPU instance.
    card: Any = None  # NVML's handle, if NVML knows the GPU.


def load() -> Any:
    """The pynvml module, or None on a machine with no NVIDIA driver, which is spared its import."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    import pynvml

    return pynvml


def gpm_support() -> dict[str, bool]:
    """For each kind of GPU in this machine, whether it has GPM."""
    if (nvml := load()) is not None:
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return {nvml.nvmlDeviceGetName(card): has_gpm(nvml, card) for card in usable_cards(nvml)}
    return {}


def usable_cards(nvml: Any) -> list[Any]:
    """NVML's count includes GPUs that this process may not open, and those that have fallen off the bus."""
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):
            cards.append(nvml.nvmlDeviceGetHandleByIndex(index))
    return cards


def has_gpm(nvml: Any, card: Any) -> bool:
    if card is not None:
        with suppress(nvml.NVMLError):
            return bool(nvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice)
    return False


def locate(nvml: Any, gpu: Gpu) -> Place:
    labels = [] if nvml is None else [f"GPU-{gpu.uuid}", f"MIG-{gpu.uuid}"]
    for label in labels:
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            handle = nvml.nvmlDeviceGetHandleByUUID(label)
            if label.startswith("GPU") and not _is_instance(nvml, handle):
                return Place(gpu, label, card_uuid=label, card=handle)
            card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
            instance = nvml.nvmlDeviceGetGpuInstanceId(handle)
            return Place(gpu, f"MIG-{gpu.uuid}", card_uuid=nvml.nvmlDeviceGetUUID(card), instance=instance, card=card)
    return Place(gpu, f"GPU-{gpu.uuid}", card_uuid=f"GPU-{gpu.uuid}")


def _is_instance(nvml: Any, handle: Any) -> bool:
    with suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceIsMigDeviceHandle(handle))
    return False


class GpmSource:
    """A `Source` on NVML. GPM's counters only rise, so two samples give the means over all the time between them."""

    def __init__(self, nvml: Any, places: list[Place]) -> None:
        self._nvml, self._places = nvml, places
        self._clocks: list[list[int]] = [[] for _ in places]
        self._samples = [(nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()) for _ in places]
        try:
            for place, (first, _) in zip(places, self._samples, strict=True):
                self._sample(place, first)
        except nvml.NVMLError:
            self.close()
            raise
        self._sampled_at = monotonic()

    def poll(self) -> None:
        """The clock moves with the load and the power limit, and has no counter."""
        for place, clocks in zip(self._places, self._clocks, strict=True):
            with suppress(self._nvml.NVMLError):
                clocks.append(self._nvml.nvmlDeviceGetClockInfo(place.card, self._nvml.NVML_CLOCK_SM))

    def take(self) -> dict[str, Activity]:
        if monotonic() - self._sampled_at <= _REFRESH_S:
            return {}
        found = {}
        for index, place in enumerate(self._places):
            before, now = self._samples[index]
            self._sample(place, now)
            self._samples[index] = (now, before)  # The older buffer takes the next sample.
            clocks, self._clocks[index] = self._clocks[index], []
            tensor, sm, dram, *pcie = self._between(before, now)
            rx, tx = (None if mib is None else mib * _GB_PER_MIB for mib in pcie)
            estimate = place.gpu.estimate_tflops(tensor, fmean(clocks) if clocks else None)
            found[place.label] = Activity(tensor, sm, dram, rx, tx, estimate)
        self._sampled_at = monotonic()
        return found

    def close(self) -> None:
        while self._samples:
            for sample in self._samples.pop():
                with suppress(self._nvml.NVMLError):
                    self._nvml.nvmlGpmSampleFree(sample)

    def _sample(self, place: Place, into: Any) -> None:
        if place.instance is None:
            self._nvml.nvmlGpmSampleGet(place.card, into)
        else:
            self._nvml.nvmlGpmMigSampleGet(place.card, place.instance, into)

    def _between(self, before: Any, now: Any) -> list[float | None]:
        nvml = self._nvml
        request = nvml.c_nvmlGpmMetricsGet_t(nvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS), before, now)
        metrics = request.metrics[: len(_METRICS)]
        for metric, name in zip(metrics, _METRICS, strict=True):
            metric.metricId = getattr(nvml, f"NVML_GPM_METRIC_{name}")
        nvml.nvmlGpmMetricsGet(request)
        return [each.value if each.nvmlReturn == nvml.NVML_SUCCESS and each.value >= 0 else None for each in metrics]
