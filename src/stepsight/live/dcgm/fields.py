"""The DCGM fields that stepsight reads."""

from __future__ import annotations

from typing import NamedTuple


class Field(NamedTuple):
    """One figure, and the names that exporters give it."""

    figure: str  # Its attribute in GpuFigures.
    title: str
    help: str
    # Each name, with the factor from its unit to the figure's. Every exporter takes the first. Those in lower case
    # are from exporter 1.x, and those that end in a unit came with DCGM 4.6 and 4.7.
    names: dict[str, float]

    @property
    def name(self) -> str:
        return next(iter(self.names))

    @property
    def profiling(self) -> bool:
        return self.name.startswith("DCGM_FI_PROF_")


FIELDS = (
    Field(
        "tensor_active_pct",
        "tensor activity",
        "Share of cycles with the tensor pipes at work (0 to 1).",
        {
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 100,
            "DCGM_FI_PROF_TENSOR_UTIL_RATIO": 100,
            "dcgm_fi_prof_pipe_tensor_active": 100,
        },
    ),
    Field(
        "sm_active_pct",
        "SM activity",
        "Share of cycles in which an SM holds a warp (0 to 1).",
        {"DCGM_FI_PROF_SM_ACTIVE": 100, "DCGM_FI_PROF_SM_UTIL_RATIO": 100, "dcgm_fi_prof_sm_active": 100},
    ),
    Field(
        "dram_active_pct",
        "DRAM activity",
        "Share of cycles in which device memory moves data (0 to 1).",
        {"DCGM_FI_PROF_DRAM_ACTIVE": 100, "DCGM_FI_PROF_DRAM_UTIL_RATIO": 100, "dcgm_fi_prof_dram_active": 100},
    ),
    Field(
        "pcie_rx_bytes_per_s",
        "PCIe traffic to the GPU",
        "Bytes a second that the GPU receives over PCIe.",
        {"DCGM_FI_PROF_PCIE_RX_BYTES": 1, "dcgm_fi_prof_pcie_rx_bytes": 1},
    ),
    Field(
        "pcie_tx_bytes_per_s",
        "PCIe traffic from the GPU",
        "Bytes a second that the GPU sends over PCIe.",
        {"DCGM_FI_PROF_PCIE_TX_BYTES": 1, "dcgm_fi_prof_pcie_tx_bytes": 1},
    ),
    Field(
        "utilization_pct",
        "utilization",
        "Share of time with any kernel running (0 to 100).",
        {"DCGM_FI_DEV_GPU_UTIL": 1, "DCGM_FI_DEV_GPU_UTIL_RATIO": 100, "dcgm_gpu_utilization": 1},
    ),
    Field(
        "sm_clock_mhz",
        "SM clock",
        "Clock rate of the SMs in MHz.",
        {"DCGM_FI_DEV_SM_CLOCK": 1, "DCGM_FI_DEV_SM_CLOCK_HERTZ": 1e-6, "dcgm_sm_clock": 1},
    ),
)
BY_NAME = {name: field for field in FIELDS for name in field.names}
