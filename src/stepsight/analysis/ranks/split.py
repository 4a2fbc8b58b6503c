"""Which ranks a capture holds. An nsys report can hold all of a node's."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from stepsight import markers
from stepsight.analysis.kernel_names import is_communication
from stepsight.readers.tables import Capture, rows_named

_IN_NAME = re.compile(
    r"(?<![a-z])(?:global_?)?(?<!local_)(?<!local-)(?<!node_)rank[-_= ]?(\d{1,7})(?:of(\d{1,7}))?", re.I
)


class CaptureRanks(NamedTuple):
    """The ranks in a capture, each with its process."""

    processes: dict[int, int | None]  # By rank, in order. None stands for the whole capture.
    world_size: int | None = None
    assumed: bool = False  # Nothing in the capture gives the ranks, so they are numbered by their GPUs.


def ranks_in(capture: Capture, name: str) -> CaptureRanks:
    if found := _marked(capture):
        return found
    if capture.rank is not None:
        return CaptureRanks({capture.rank: None}, capture.world_size)
    kernels = capture.kernels
    if kernels["process"].nunique() > 1:
        collectives = kernels[rows_named(kernels, is_communication)]
        if len(devices := collectives.groupby("process")["device"].min().sort_values(kind="stable")) > 1:
            return CaptureRanks(dict(enumerate(map(int, devices.index))), assumed=True)
    if in_name := _IN_NAME.search(name):
        return CaptureRanks({int(in_name[1]): None}, int(in_name[2]) if in_name[2] else None)
    return CaptureRanks({})


def _marked(capture: Capture) -> CaptureRanks | None:
    own = capture.ranges[capture.ranges["own"]]
    marks = own[rows_named(own, lambda name: markers.kind_of(name) in (markers.WINDOW, markers.RANK))]
    processes, world_size = {}, None
    for name, process in zip(marks["name"], marks["process"], strict=True):
        facts = markers.window_facts(name)
        if (rank := markers.fact(facts, "rank", int)) is not None:
            processes[rank], world_size = int(process), markers.fact(facts, "world_size", int)
    if len(processes) == 1:
        return CaptureRanks(dict.fromkeys(processes), world_size)
    return CaptureRanks(dict(sorted(processes.items())), world_size) if processes else None


def without(capture: Capture, processes: Collection[int | None]) -> Capture:
    tables: dict[str, Any] = {
        name: rows[~rows["process"].isin(processes)]
        for name, rows in vars(capture).items()
        if isinstance(rows, pd.DataFrame) and "process" in rows
    }
    return replace(capture, **tables)
