"""Which ranks a capture holds. An nsys report can hold all of a node's."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from stepsight import markers
from stepsight.analysis.kernel_names import is_communication
from stepsight.readers.tables import Capture

_IN_NAME = re.compile(
    r"(?<![a-z])(?:global_?)?(?<!local_)(?<!local-)(?<!node_)rank[-_= ]?(\d{1,7})(?:of(\d{1,7}))?", re.I
)


class Members(NamedTuple):
    processes: dict[int, int | None]  # By rank, in order. None stands for the whole capture.
    world_size: int | None = None
    assumed: bool = False  # Nothing in the capture gives the ranks, so they are numbered by their GPUs.


def members_of(capture: Capture, name: str) -> Members:
    if found := _marked(capture):
        return found
    if capture.rank is not None:
        return Members({capture.rank: None}, capture.world_size)
    kernels = capture.kernels
    if kernels["process"].nunique() > 1:
        talking = kernels[kernels["name"].isin([each for each in kernels["name"].unique() if is_communication(each)])]
        if len(devices := talking.groupby("process")["device"].min().sort_values(kind="stable")) > 1:
            return Members(dict(enumerate(map(int, devices.index))), assumed=True)
    return members_by_name(name)


def members_by_name(name: str) -> Members:
    found = _IN_NAME.search(name)
    return Members({int(found[1]): None}, int(found[2]) if found[2] else None) if found else Members({})


def _marked(capture: Capture) -> Members | None:
    own = capture.ranges[capture.ranges["own"]]
    names = [name for name in own["name"].unique() if name.partition(" ")[0] in (markers.WINDOW, markers.RANK)]
    marks, processes, world_size = own[own["name"].isin(names)], {}, None
    for name, process in zip(marks["name"], marks["process"], strict=True):
        facts = markers.window_facts(name)
        if (rank := markers.fact(facts, "rank", int)) is not None:
            processes[rank], world_size = int(process), markers.fact(facts, "world_size", int)
    if len(processes) == 1:
        return Members(dict.fromkeys(processes), world_size)
    return Members(dict(sorted(processes.items())), world_size) if processes else None


def without(capture: Capture, processes: Collection[int | None]) -> Capture:
    tables: dict[str, Any] = {
        name: rows[~rows["process"].isin(processes)]
        for name, rows in vars(capture).items()
        if isinstance(rows, pd.DataFrame) and "process" in rows
    }
    return replace(capture, **tables)
