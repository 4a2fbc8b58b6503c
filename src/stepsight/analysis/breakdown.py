"""Where the window's time goes on a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stepsight.analysis.intervals import Intervals, covering, intersect, length, subtract
from stepsight.analysis.kernel_names import is_communication, uses_tensor_cores
from stepsight.analysis.units import ms
from stepsight.readers.tables import Capture
from stepsight.summary.figures import Breakdown, Kernel
from stepsight.summary.timeline import TENSOR_CORE_KINDS


class Parts(NamedTuple):
    """One GPU's share of `Breakdown`."""

    tensor: Intervals
    unknown: Intervals
    other: Intervals
    communication: Intervals
    copy: Intervals
    idle: Intervals


def kernel_kinds(names: Iterable[str], rows: list[Kernel]) -> dict[str, str]:
    """The part of the breakdown that each kernel belongs to. The kernel table's verdict comes before the name's."""
    judged = {row.name: row.tensor_core for row in rows}
    kinds = {}
    for name in names:
        use = judged[name] if name in judged else uses_tensor_cores(name)
        kinds[name] = "communication" if is_communication(name) else TENSOR_CORE_KINDS[use]
    return kinds


def cut_window(capture: Capture, window: Intervals, device: int, rows: list[Kernel]) -> Parts:
    """All work on the GPU counts, whoever launched it: the GPU is not idle while it runs."""
    kernels, copies, memsets, graphs = (work[work["device"] == device] for work in capture.work)
    kinds: dict[str, list[str]] = {"tensor": [], "unknown": [], "other": [], "communication": []}
    for name, kind in kernel_kinds(kernels["name"].unique(), rows).items():
        kinds[kind].append(name)
    spans = kernels[["start", "end"]]
    tensor, unknown, other, communication = (spans[kernels["name"].isin(names)] for names in kinds.values())
    left, parts = window, []
    for work in ([tensor], [unknown, graphs], [other], [communication], [copies, memsets]):
        parts.append(intersect(covering(*work), left))
        left = subtract(left, parts[-1])
    return Parts(*parts, left)  # type: ignore[call-arg]


def breakdown_of(parts: list[Parts]) -> Breakdown:
    """The mean over the GPUs."""
    return Breakdown(*(ms(sum(map(length, kind)) / len(parts)) for kind in zip(*parts, strict=True)))
