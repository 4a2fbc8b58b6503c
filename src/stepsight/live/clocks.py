"""A GPU's clock during a window, and NVML's reasons for it. Nothing here changes a setting."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from stepsight import markers
from stepsight.live import nvml as nvml_cards
from stepsight.live.gpus import job_gpus
from stepsight.system.messages import attempt_quietly
from stepsight.system.wakeups import StopEvent

PERIOD_S = 0.025
MAX_READINGS = 200  # The latest are kept.
_LONGEST_READING_S = 1  # A GPU that has failed can keep NVML from answering.


class _Reading(NamedTuple):
    reasons: int  # NVML's bits.
    mhz: int
    watts: int  # 0 where the card doesn't say.


class ClockWatch:
    """Reads the clocks of the job's GPUs on a thread, from `start` to `stop`. With no NVML it does nothing."""

    def __init__(self) -> None:
        gpus = job_gpus()
        self._nvml: Any = nvml_cards.load() if gpus else None
        cards = (nvml_cards.locate(self._nvml, gpu).card for gpu in gpus)
        self._cards = [(card, deque[_Reading](maxlen=MAX_READINGS)) for card in cards if card is not None]
        self._stopping = StopEvent()
        self._thread = threading.Thread(target=self._run, name="stepsight-clocks", daemon=True)

    def start(self) -> None:
        if self._cards:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LONGEST_READING_S)

    def marks(self) -> Iterator[str]:
        """One for each GPU that was read."""
        for card, readings in self._cards:
            if readings and not self._thread.is_alive():
                reasons, mhz, watts = map(markers.listed, zip(*readings, strict=True))
                yield markers.facts_mark(markers.CLOCKS, reasons=reasons, mhz=mhz, watts=watts, **self._limits(card))

    def _run(self) -> None:
        """The last reading is taken at `stop`, so that the shortest window has one."""
        with attempt_quietly("read the GPU's clock"):
            is_last = False
            while not is_last:
                is_last = self._stopping.wait(PERIOD_S)
                for card, readings in self._cards:
                    with suppress(self._nvml.NVMLError):
                        readings.append(self._read(card))

    def _read(self, card: Any) -> _Reading:
        nvml = self._nvml
        return _Reading(
            reasons=nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),
            mhz=nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
            watts=self._watts(nvml.nvmlDeviceGetPowerUsage, card) or 0,
        )

    def _limits(self, card: Any) -> dict[str, int | None]:
        nvml = self._nvml
        return {
            "max_mhz": self._ask(nvml.nvmlDeviceGetMaxClockInfo, card, nvml.NVML_CLOCK_SM),
            "default_mhz": self._ask(
                nvml.nvmlDeviceGetClock, card, nvml.NVML_CLOCK_SM, nvml.NVML_CLOCK_ID_APP_CLOCK_DEFAULT
            ),
            "limit_w": self._watts(nvml.nvmlDeviceGetEnforcedPowerLimit, card),
            "default_limit_w": self._watts(nvml.nvmlDeviceGetPowerManagementDefaultLimit, card),
        }

    def _watts(self, query: Callable[..., int], card: Any) -> int | None:
        milliwatts = self._ask(query, card)
        return None if milliwatts is None else round(milliwatts / 1000)

    def _ask(self, query: Callable[..., int], *arguments: Any) -> int | None:
        with suppress(self._nvml.NVMLError):  # Not every card answers every query.
            return query(*arguments)
        return None
