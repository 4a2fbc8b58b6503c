"""The tables that every reader fills. Times are integer nanoseconds on one clock."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

UNKNOWN = -1  # In a column of counts or ids.
BEFORE_CAPTURE = -(2**62)  # The launch time of work that was queued before recording began.

LAUNCH_CALL = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
# Calls in which the host waits for the GPU, and calls in which it may: a copy of pageable memory blocks.
SYNC_CALL = re.compile(r"(Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(?!\w*Async)|^(cuda|cuMem|hip)Free(_v\d+)?$")
COPY_CALL = re.compile(r"Memcpy\w*Async")

CALLS = dict.fromkeys(("start", "end", "process", "correlation", "thread"), "int64")
WORK = dict.fromkeys(("start", "end", "process", "device", "correlation"), "int64")
GRID = ("grid_x", "grid_y", "grid_z")
BLOCK = ("block_x", "block_y", "block_z")
KERNELS = {**WORK, "name": "object", **dict.fromkeys((*GRID, *BLOCK, "registers", "shared_bytes"), "int64")}
COPIES = {**WORK, "direction": "object", "bytes": "int64", "pageable": "int64"}  # pageable: 1, 0 or UNKNOWN
RANGES = {"start": "int64", "end": "int64", "process": "int64", "name": "object", "number": "int64", "own": "bool"}
RANGES["thread"] = "int64"
SAMPLES = {"start": "int64", "device": "int64", "tensor_pct": "float64"}


@dataclass(frozen=True)
class Device:
    """A GPU's name, and the limits of one of its multiprocessors."""

    name: str
    major: int | None = None
    warps: int | None = None
    blocks: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None


class Operator(NamedTuple):
    name: str
    shapes: tuple[tuple[int, ...], ...]  # Of its tensor inputs.
    dtype: str


@dataclass
class Capture:
    """The four tables of GPU work also have the columns `launched` and `thread`, from `with_launch_times`."""

    tool: str
    kernels: pd.DataFrame
    copies: pd.DataFrame
    memsets: pd.DataFrame
    graphs: pd.DataFrame  # CUDA graphs that were traced as wholes.
    ranges: pd.DataFrame  # `own` says that stepsight wrote it. Its marks are here too.
    samples: pd.DataFrame
    devices: dict[int, Device]
    launches: pd.DataFrame  # The host's calls that launch a kernel or a `graph`, as CALLS.
    waits: pd.DataFrame  # Those of SYNC_CALL and COPY_CALL, as CALLS and with `sync` for the former.
    diagnostics: list[str]  # The tool's own warnings, which matter only when the capture is empty.
    notes: list[str]
    symbols: dict[str, set[str]] = field(default_factory=dict)  # Each kernel name's mangled forms.
    operators: dict[int, Operator] = field(default_factory=dict)  # Of matrix kernels, by correlation id.
    sites: pd.Series[str] | None = None  # Where the job's Python stood, by time.
    rank: int | None = None  # Where the tool itself records them.
    world_size: int | None = None

    @property
    def work(self) -> list[pd.DataFrame]:
        return [self.kernels, self.copies, self.memsets, self.graphs]


def table(rows: Iterable[Sequence[Any]], columns: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(columns)).astype(dict(columns))


def sort_calls(calls: pd.DataFrame, names: Mapping[Any, str]) -> dict[str, Any]:
    """`Capture`'s tables of calls. `names` has the text for each value in the column `name`."""

    def matching(pattern: re.Pattern[str]) -> pd.Series[bool]:
        return calls["name"].isin([key for key, name in names.items() if pattern.search(name)])

    sync = matching(SYNC_CALL)
    return {
        "launches": calls.assign(graph=matching(re.compile("GraphLaunch")))[matching(LAUNCH_CALL)],
        "waits": calls.assign(sync=sync)[sync | matching(COPY_CALL)],
    }


def with_launch_times(work: pd.DataFrame, calls: pd.DataFrame) -> pd.DataFrame:
    """Add the time at which the host launched each piece of GPU work, and the thread that did.

    Correlation ids rise with time within a process, and repeat across processes. Work whose own call was not traced
    takes the time of the call before it. Work with no id, or in a process with no calls, takes its own start.
    """
    launched = work["start"].to_numpy().copy()
    thread, correlation = np.full(len(work), UNKNOWN), work["correlation"].to_numpy()
    for process, own in calls[calls["correlation"] > 0].groupby("process"):
        first = own.groupby("correlation")[["start", "thread"]].min()
        rows = (work["process"] == process).to_numpy() & (correlation > 0)
        before = np.searchsorted(first.index.to_numpy(), correlation[rows], side="right") - 1
        launched[rows] = np.where(before >= 0, first["start"].to_numpy()[before], BEFORE_CAPTURE)
        thread[rows] = first["thread"].to_numpy()[before]
    return work.assign(launched=launched, thread=thread)
