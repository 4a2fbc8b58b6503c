"""The DCGM fields that stepsight reads."""

from __future__ import annotations

from typing import NamedTuple


class Field(NamedTuple):
    name: str
    figure: str  # Its attribute in GpuFigures.
    title: str
    help: str
    other_names: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.other_names)

    @property
    def profiling(self) -> bool:
        return self.name.startswith("DCGM_FI_PROF_")

    @property
    def ratio(self) -> bool:
        return self.name.endswith("_ACTIVE")


FIELDS = (
    Field(
        "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
        "tensor_active_pct",
        "tensor activity",
        "Share of cycles with the tensor pipes at work (0 to 1).",
    ),
    Field(
        "DCGM_FI_PROF_SM_ACTIVE",
        "sm_active_pct",
        "SM activity",
        "Share of cycles in which an SM holds a warp (0 to 1).",
    ),
    Field(
        "DCGM_FI_PROF_DRAM_ACTIVE",
        "dram_active_pct",
        "DRAM activity",
        "Share of cycles in which device memory moves data (0 to 1).",
    ),
    Field(
        "DCGM_FI_PROF_PCIE_RX_BYTES",
        "pcie_rx_bytes_per_s",
        "PCIe traffic to the GPU",
        "Bytes a second that the GPU receives over PCIe.",
    ),
    Field(
        "DCGM_FI_PROF_PCIE_TX_BYTES",
        "pcie_tx_bytes_per_s",
        "PCIe traffic from the GPU",
        "Bytes a second that the GPU sends over PCIe.",
    ),
    Field(
        "DCGM_FI_DEV_GPU_UTIL",
        "utilization_pct",
        "utilization",
        "Share of time with any kernel running (0 to 100).",
    ),
    Field("DCGM_FI_DEV_SM_CLOCK", "sm_clock_mhz", "SM clock", "Clock rate of the SMs in MHz."),
)
BY_NAME = {name: field for field in FIELDS for name in field.names}
