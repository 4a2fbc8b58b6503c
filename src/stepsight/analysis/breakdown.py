"""Where the window's time goes on a GPU."""

from __future__ import annotations

from typing import NamedTuple

from stepsight.analysis.intervals import Intervals, covering, intersect, length, subtract
from stepsight.analysis.kernel_names import is_communication, uses_tensor_cores
from stepsight.analysis.units import ms
from stepsight.readers.tables import Capture
from stepsight.summary import Breakdown, Kernel


class Parts(NamedTuple):
    """One GPU's share of `Breakdown`."""

    tensor: Intervals
    unknown: Intervals
    other: Intervals
    communication: Intervals
    copy: Intervals
    idle: Intervals


def cut_window(capture: Capture, window: Intervals, device: int, rows: list[Kernel]) -> Parts:
    """All work on the GPU counts, whoever launched it: the GPU is not idle while it runs."""
    kernels, copies, memsets, graphs = (work[work["device"] == device] for work in capture.work)
    judged = {row.name: row.tensor_core for row in rows}
    kinds: dict[object, list[str]] = {True: [], None: [], False: [], "communication": []}
    for name in kernels["name"].unique():
        use = judged[name] if name in judged else uses_tensor_cores(name)
        kinds["communication" if is_communication(name) else use].append(name)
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
