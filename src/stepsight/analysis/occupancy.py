"""Theoretical occupancy: the share of a multiprocessor's warps that a launch configuration lets it hold."""

from __future__ import annotations

from stepsight.analysis.units import round_up
from stepsight.readers.tables import Device

_WARP = 32
_PARTITIONS = 4  # Each has its own quarter of the register file.
_REGISTER_UNIT = 256


def theoretical_occupancy(device: Device | None, threads: int, registers: int, shared_bytes: int) -> float | None:
    if not (device and device.major and device.warps and device.blocks and device.registers and device.shared_bytes):
        return None
    if threads <= 0 or registers <= 0 or shared_bytes < 0:
        return None
    warps = round_up(threads, _WARP) // _WARP
    by_registers = device.registers // _PARTITIONS // round_up(registers * _WARP, _REGISTER_UNIT) * _PARTITIONS
    # From Ampere on, the driver reserves 1 KiB of shared memory for each block.
    shared = round_up(shared_bytes + 1024, 128) if device.major >= 8 else round_up(shared_bytes, 256)
    blocks = min(device.blocks, min(device.warps, by_registers) // warps, device.shared_bytes // max(shared, 1))
    return 100 * blocks * warps / device.warps
