"""The kernel table: one row per full name, longest first."""

from __future__ import annotations

from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

import pandas as pd

from stepsight.analysis.kernel_names import uses_tensor_cores
from stepsight.analysis.short_names import short_names
from stepsight.analysis.tensor import activity_by_kernel
from stepsight.analysis.triton import triton_verdicts
from stepsight.analysis.units import ms, round_up
from stepsight.readers.tables import BLOCK, GRID, Capture, Device
from stepsight.summary.figures import Kernel

# Kernels with no matrix work read up to 6% on the tensor pipes, so a low reading proves nothing either way.
CLEARLY_ACTIVE_PCT = 15

_WARP = 32
_PARTITIONS = 4  # Each has its own quarter of the register file.
_REGISTER_UNIT = 256


class _Shape(NamedTuple):
    """The launches of one kernel that share a configuration."""

    time: int
    launches: int
    grid: list[int]
    block: list[int]
    occupancy: float | None


def kernel_rows(capture: Capture, counted: pd.DataFrame, notes: list[str]) -> list[Kernel]:
    keys = ["name", "device", "registers", "shared_bytes", *GRID, *BLOCK]
    timed = counted.assign(time=counted["end"] - counted["start"])
    totals: Any = timed.groupby(keys, observed=True)["time"].agg(["sum", "size"]).reset_index()
    shapes = defaultdict(list)
    for name, device, registers, shared_bytes, *sizes, time, launches in totals.itertuples(index=False):
        grid, block = sizes[:3], sizes[3:]
        occupancy = theoretical_occupancy(capture.devices.get(device), prod(block), registers, shared_bytes)
        shapes[name].append(_Shape(time, launches, grid, block, occupancy))
    activity = activity_by_kernel(capture, counted)
    short = short_names(capture.kernels["name"].unique())  # Of all, since the timeline shows uncounted ones too.
    from_ptx = triton_verdicts(capture.ranges, counted)
    rows = [_row(name, short[name], own, activity.get(name), from_ptx.get(name)) for name, own in shapes.items()]
    if any(row.tensor_core is None and row.name.startswith("triton_") for row in rows):
        notes.append(
            "Whether some of torch.compile's kernels use tensor cores is unknown: their PTX was not read, or kernels "
            "of one name differ. `stepsight run --deep` measures it."
        )
    if len(capture.samples) and len(activity) < len(rows):
        notes.append("Tensor activity is shown only for kernels that ran alone for a whole counter sample.")
    if any(row.theoretical_occupancy_pct is None for row in rows):
        notes.append(
            "Occupancy is unknown where the capture lacks the GPU's limits or a kernel's launch configuration."
        )
    return longest_first(rows)


def longest_first(rows: list[Kernel]) -> list[Kernel]:
    return sorted(rows, key=lambda row: (-(row.ms or 0), row.name))


def judge_by_name(name: str, active_pct: float | None) -> bool | None:
    """Whether a kernel uses tensor cores. Activity decides only where the name can't."""
    tensor_core = uses_tensor_cores(name)
    if tensor_core is None and (active_pct or 0) >= CLEARLY_ACTIVE_PCT:
        return True
    return tensor_core


def _row(name: str, short_name: str, shapes: list[_Shape], active_pct: float | None, from_ptx: bool | None) -> Kernel:
    time = sum(shape.time for shape in shapes)
    main = max(shapes, key=lambda shape: shape.time)
    weighted = [shape.occupancy * shape.time for shape in shapes if shape.occupancy is not None]
    return Kernel(
        name=name,
        short_name=short_name,
        count=sum(shape.launches for shape in shapes),
        ms=ms(time),
        tensor_core=judge_by_name(name, active_pct) if from_ptx is None else from_ptx,
        tensor_active_pct=active_pct,
        grid=main.grid if min(main.grid) > 0 else None,
        block=main.block if min(main.block) > 0 else None,
        theoretical_occupancy_pct=round(sum(weighted) / time, 4) if time and len(weighted) == len(shapes) else None,
    )


def theoretical_occupancy(device: Device | None, threads: int, registers: int, shared_bytes: int) -> float | None:
    """The share of a multiprocessor's warps that a launch configuration lets it hold."""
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
