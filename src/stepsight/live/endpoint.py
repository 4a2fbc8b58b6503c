"""The Prometheus endpoint: the latest reading, and the latest window's figures."""

from __future__ import annotations

import errno
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily

from stepsight.errors import StepsightError
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.headline import headline_figures, is_unprofiled
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import say

PORTS_TRIED = 64  # Each process of a node takes the first that is free.

# In the order of `Activity`, with the factor to Prometheus's base unit.
_LIVE = (
    ("tensor_active_ratio", 0.01, "Tensor activity: the share of cycles in which the tensor cores worked."),
    ("sm_active_ratio", 0.01, "SM activity: the share of cycles in which an SM had a warp to run."),
    ("dram_active_ratio", 0.01, "DRAM activity: the share of cycles in which GPU memory moved data."),
    ("pcie_rx_bytes_per_second", 1e9, "PCIe traffic to the GPU."),
    ("pcie_tx_bytes_per_second", 1e9, "PCIe traffic from the GPU."),
    ("tensor_estimated_flops", 1e12, "An estimate of 16-bit tensor FLOP/s, from tensor activity and the clock."),
)
# By the field of `StepFigures`.
_STEPS = {
    "step_ms": ("step_seconds", 1e-3, "The mean time of an unprofiled step."),
    "samples_per_s": ("samples_per_second", 1, "This rank's samples/s."),
    "tokens_per_s": ("tokens_per_second", 1, "This rank's tokens/s."),
    "mfu_pct": ("mfu_ratio", 0.01, "MFU: the model's FLOP/s as a share of the GPU's peak."),
    "data_wait_pct": ("data_wait_ratio", 0.01, "The share of a step that is spent fetching batches."),
    "memory_peak_gb": ("memory_peak_bytes", 1e9, "The peak of allocated GPU memory."),
}

_shared: dict[tuple[str, int], Endpoint] = {}


def job_name() -> str:
    slurm = "-".join(filter(None, map(os.environ.get, ("SLURM_JOB_NAME", "SLURM_JOB_ID"))))
    script = Path((sys.argv or [""])[0])
    name = script.parent.name if script.stem == "__main__" else script.stem.lstrip("-")
    return os.fsencode(os.environ.get("STEPSIGHT_JOB") or slurm or name or "python").decode(errors="replace")


class Endpoint:
    """An HTTP server for `/metrics`. `Monitor` sets its attributes, and the server's threads read them."""

    def __init__(self, host: str, port: int, rank: int) -> None:
        self.summary: Summary | None = None
        self.reading: Reading | None = None
        self.reading_expires = math.inf  # On the monotonic clock. A dead source must not look like a steady one.
        self.step: int | None = None
        self._labels = {"job": job_name(), "rank": str(rank)}
        registry = CollectorRegistry()
        registry.register(self)
        self._server = _serve(host, port, registry)
        self.port: int = self._server.server_port

    @classmethod
    def shared(cls, host: str, port: int, rank: int) -> Endpoint:
        """The process's own, which lasts as long as the process: a short job's last window can still be scraped."""
        if (host, port) not in _shared:
            _shared[host, port] = endpoint = cls(host, port, rank)
            address = f"[{host}]" if ":" in host else host
            say(f"Prometheus metrics of rank {rank} are at http://{address}:{endpoint.port}/metrics")
        return _shared[host, port]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        summary, reading = self.summary, self.reading
        gauges = [self._gauge("step", "The number of the step that is running.", {"": self.step})]
        if reading is not None and time.monotonic() < self.reading_expires:
            for index, (name, factor, text) in enumerate(_LIVE):
                values = {uuid: activity[index] for uuid, activity in reading.gpus.items()}
                gauges.append(self._gauge(f"live_{name}", text, values, factor, "UUID"))
            for field, (name, factor, text) in _STEPS.items():
                gauges.append(self._gauge(f"live_{name}", text, {"": getattr(reading.steps, field)}, factor))
        if summary is not None:
            for name, value, factor, text in _window_figures(summary):
                gauges.append(self._gauge(f"window_{name}", f"{text} in the latest window.", {"": value}, factor))
            lost = {finding.id: finding.lost_pct for finding in summary.findings or ()}
            text = "The share of a step that a fix could win back."
            gauges.append(self._gauge("window_finding_lost_ratio", text, lost, 0.01, "finding"))
        return (gauge for gauge in gauges if gauge.samples)

    def _gauge(self, name: str, text: str, values: Any, factor: float = 1, label: str = "") -> GaugeMetricFamily:
        """`values` holds a figure for each value of `label`."""
        gauge = GaugeMetricFamily(f"stepsight_{name}", text)
        for key, value in values.items():
            if value is not None:
                labels = {**self._labels, label: key} if label else self._labels
                gauge.add_sample(gauge.name, labels, value * factor)
        return gauge


def _window_figures(summary: Summary) -> list[tuple[str, float | None, float, str]]:
    main = headline_figures(summary)
    which = "unprofiled where stepsight_window_is_unprofiled is 1,"
    return [
        ("first_step", summary.steps.first, 1, "The first step"),
        ("is_unprofiled", int(is_unprofiled(summary)), 1, "Whether profiler overhead is left out of the figures"),
        ("step_seconds", main.step_ms, 1e-3, f"The mean step time, {which}"),
        ("profiled_step_seconds", summary.steps.mean_ms, 1e-3, "The mean step time with the profiler on"),
        ("baseline_step_seconds", summary.steps.baseline_ms, 1e-3, "The mean step time without the profiler"),
        ("gpu_busy_ratio", main.gpu_busy_pct, 0.01, f"The share of the step with GPU work, {which}"),
        (
            "tensor_kernel_time_ratio",
            summary.tensor.kernel_time_pct,
            0.01,
            "Tensor-core time: the share of kernel time in kernels that use tensor cores",
        ),
        (
            "tensor_active_ratio",
            main.tensor_active_pct,
            0.01,
            f"Tensor activity: the share of cycles in which the tensor cores worked, {which}",
        ),
        (
            "copy_overhead_ratio",
            main.copy_overhead_pct,
            0.01,
            f"Copy overhead: the share of the step spent copying with no kernel running, {which}",
        ),
        ("mfu_ratio", summary.compute.mfu_pct, 0.01, "MFU: the model's FLOP/s as a share of the GPU's peak"),
        ("samples_per_second", summary.throughput.samples_per_s, 1, "This rank's samples/s"),
        ("tokens_per_second", summary.throughput.tokens_per_s, 1, "This rank's tokens/s"),
        ("memory_peak_bytes", summary.memory.peak_bytes, 1, "The peak of allocated GPU memory"),
    ]


def _serve(host: str, first_port: int, registry: CollectorRegistry) -> Any:
    why = f"all {PORTS_TRIED} ports from there on are taken"
    for port in range(first_port, min(first_port + PORTS_TRIED, 2**16)):
        try:
            return start_http_server(port, host, registry)[0]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                why = error.strerror or str(error)
                break
    raise StepsightError(f"{host}:{first_port} can't be listened on: {why}. Give prometheus another address.")


def _close_in_forked_child() -> None:
    """A loader's worker must not keep the port open after the job."""
    while _shared:
        _shared.popitem()[1]._server.socket.close()


in_forked_children(_close_in_forked_child)
