"""Live counters from a dcgm-exporter. Its page is read on a thread of its own, so nothing waits for it."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque

from stepsight.errors import StepsightError
from stepsight.live.dcgm.page import GpuFigures, read_page
from stepsight.live.dcgm.source import shown
from stepsight.live.nvml import Place
from stepsight.live.reading import Activity, mean
from stepsight.system.messages import Warner
from stepsight.system.wakeups import StopEvent

POLL_S = 1
STALE_AFTER_S = 2 * POLL_S
TIMEOUT_S = 5


class ExporterSource:
    """A `Source` on a dcgm-exporter. Its thread reads the page each second, until `close`."""

    def __init__(self, url: str, places: list[Place], warner: Warner) -> None:
        self._url, self._places, self._warner = url, places, warner
        self._polls: deque[tuple[str, Activity]] = deque()
        self._latest: dict[str, Activity] = {}
        self._stale_at = 0.0
        self._closed = StopEvent()
        threading.Thread(target=self._run, name="stepsight-dcgm", daemon=True).start()

    def poll(self) -> None:
        """Its own thread does the polling."""

    def take(self) -> dict[str, Activity]:
        """The means of the pages that were read since the last call.

        A short span can fall between two pages. It then gets the earlier one, unless that is stale.
        """
        if not self._polls and time.monotonic() < self._stale_at:
            return self._latest
        by_gpu = defaultdict(list)
        while self._polls:
            label, activity = self._polls.popleft()
            by_gpu[label].append((activity, 1.0))
        return {label: mean(polls) for label, polls in by_gpu.items()}

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        began = time.monotonic()
        while not self._closed.is_set():
            with self._warner.attempt("read live counters from dcgm_url"):
                listed = read_page(self._url, TIMEOUT_S).gpus
                self._latest = {place.label: self._activity(place, listed) for place in self._places}
                self._stale_at = time.monotonic() + STALE_AFTER_S
                self._polls.extend(self._latest.items())
            self._closed.wait(POLL_S - (time.monotonic() - began) % POLL_S)

    def _activity(self, place: Place, listed: list[GpuFigures]) -> Activity:
        # CUDA_VISIBLE_DEVICES may give only the start of a UUID.
        own = [row for row in listed if (row.uuid or "").startswith(place.card_uuid)]
        own = [row for row in own if row.gpu_instance == place.instance and row.compute_instance is None]
        if len(own) != 1:
            raise StepsightError(f"{shown(self._url)} doesn't list the job's GPU, {place.label}. Give this node's URL.")
        row = own[0]
        rates = (None if rate is None else rate / 1e9 for rate in (row.pcie_rx_bytes_per_s, row.pcie_tx_bytes_per_s))
        activity = Activity(row.tensor_active_pct, row.sm_active_pct, row.dram_active_pct, *rates)
        if activity == Activity():
            raise StepsightError(f"{shown(self._url)} has no profiling fields. `stepsight dcgm read` says what to do.")
        estimate = place.gpu.estimate_tflops(row.tensor_active_pct, row.sm_clock_mhz)
        return activity._replace(tensor_tflops_estimate=estimate)
