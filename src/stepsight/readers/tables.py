"""The tables that every reader fills. Times are integer nanoseconds on one clock."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.errors import StepsightError
from stepsight.readers.operators import Operator

UNKNOWN = -1  # In a column of counts or ids.
BEFORE_CAPTURE = -(2**62)  # The launch time of work that was queued before recording began.
MAX_TIME_NS = 2**62 - 1  # Over a century. Sums of two times still fit in 64 bits.
NEWER_SCHEMA = (
    "The file's schema is version {}, and this stepsight knows {}. Whatever has moved since is missing from the "
    "figures: upgrade stepsight."
)
UNSET_TIMES = "The profiler gave no time to {} of its records, so they are left out."

LAUNCH_CALL = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
# Calls in which the host waits for the GPU, and calls in which it may: a copy of pageable memory blocks.
SYNC_CALL = re.compile(r"(Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(?!\w*Async)|^(cuda|cuMem|hip)Free(_v\d+)?$")
COPY_CALL = re.compile(r"Memcpy\w*Async")
# Calls that take memory from CUDA or give it back. Those of CUDA's own pools, which end in Async, are cheap.
ALLOCATE_CALL = re.compile(r"^(cuda|hip|cuMem)((Host)?(Malloc|Alloc)(Host)?|Create|Map|SetAccess)(_v\d+)?$")
FREE_CALL = re.compile(r"^(cuda|hip|cuMem)((Host)?Free(Host)?|Unmap|Release)(_v\d+)?$")

CALLS = dict.fromkeys(("start", "end", "process", "correlation", "thread"), "int64")
GRID = ("grid_x", "grid_y", "grid_z")
BLOCK = ("block_x", "block_y", "block_z")
RANGES = {
    "start": "int64",
    "end": "int64",
    "process": "int64",
    "name": "object",
    "number": "int64",
    "own": "bool",
    "thread": "int64",
}
SAMPLES = {"start": "int64", "device": "int64", "tensor_pct": "float64"}
# `operator` is an index of `Capture.operators`. `sequence` is the number that autograd gives to a forward operator and
# to its node in the backward pass.
OPERATOR_CALLS = dict.fromkeys(("start", "end", "process", "thread", "operator", "id", "sequence"), "int64")


@dataclass(frozen=True)
class Device:
    """A GPU's name, and the limits of one of its multiprocessors."""

    name: str
    major: int | None = None
    warps: int | None = None
    blocks: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    minor: int | None = None

    @property
    def compute_capability(self) -> float | None:
        return None if self.major is None else self.major + (self.minor or 0) / 10


@dataclass
class Capture:
    """A timeline from any tool, as tables.

    GPU work has the columns `start`, `end`, `process`, `device`, `correlation`, `launched` and `thread`.
    """

    tool: str
    kernels: pd.DataFrame  # And GRID, BLOCK, `registers`, `shared_bytes`, `operator_id` and a categorical `name`.
    copies: pd.DataFrame  # And `direction`, `bytes` and `pageable`: 1, 0 or UNKNOWN.
    memsets: pd.DataFrame
    graphs: pd.DataFrame  # CUDA graphs that were traced as wholes.
    ranges: pd.DataFrame  # `own` says that stepsight wrote it. Its marks are here too.
    samples: pd.DataFrame
    devices: dict[int, Device]
    launches: pd.DataFrame  # The host's calls that launch a kernel or a `graph`, as CALLS.
    waits: pd.DataFrame  # Those of SYNC_CALL and COPY_CALL, as CALLS and with `sync` for the former.
    allocations: pd.DataFrame  # Those of ALLOCATE_CALL and FREE_CALL, as CALLS and with `frees` and `pinned`.
    diagnostics: list[str]  # The tool's own warnings, which matter only when the capture is empty.
    notes: list[str]
    symbols: dict[str, set[str]] = field(default_factory=dict)  # Each kernel name's mangled forms.
    operators: list[Operator] = field(default_factory=list)
    # A kernel's `operator_id` is the `id` of the innermost of these around its launch, or UNKNOWN.
    operator_calls: pd.DataFrame = field(default_factory=lambda: table([], OPERATOR_CALLS))
    traces_operators: bool = False  # Whether they were recorded in the steps that count, which slows those more.
    samples_include_fp16: bool = False  # Turing has one counter for its tensor cores and plain fp16 arithmetic.
    rank: int | None = None  # Where the tool itself records them.
    world_size: int | None = None

    @property
    def work(self) -> list[pd.DataFrame]:
        return [self.kernels, self.copies, self.memsets, self.graphs]


def check_times(nanoseconds: NDArray[Any]) -> None:
    if len(nanoseconds) and (nanoseconds.min() < -MAX_TIME_NS or nanoseconds.max() > MAX_TIME_NS):
        raise StepsightError("it has times that are over a century apart, so it is damaged. Record it again.")


def rows_named(rows: pd.DataFrame, test: Callable[[str], object]) -> pd.Series[bool]:
    """Which rows have a `name` that passes a test. Each distinct name is tested once."""
    return rows["name"].isin([name for name in rows["name"].unique() if test(name)])


def table(rows: Iterable[Sequence[Any]], columns: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(columns)).astype(dict(columns))


def named(keys: pd.Series[int], names: Mapping[int, str], default: str) -> pd.Categorical[str]:
    """Each name is held once. Group by such a column with `observed=True`."""
    codes, distinct = pd.factorize(keys)
    return pd.Categorical([names.get(key, default) for key in distinct]).take(codes)


def launches_and_waits(calls: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`Capture`'s two tables of CUDA calls, from CALLS with a `name`."""
    sync, launch, plain = _matching(calls, SYNC_CALL), _matching(calls, LAUNCH_CALL), calls[list(CALLS)]
    wait = sync | _matching(calls, COPY_CALL)
    graph = _matching(calls, re.compile("GraphLaunch"))
    return plain[launch].assign(graph=graph[launch]), plain[wait].assign(sync=sync[wait])


def allocations(calls: pd.DataFrame) -> pd.DataFrame:
    """`Capture.allocations`, from CALLS with a `name`."""
    found = calls[_matching(calls, ALLOCATE_CALL) | _matching(calls, FREE_CALL)]
    return found[list(CALLS)].assign(frees=_matching(found, FREE_CALL), pinned=_matching(found, re.compile("Host")))


def _matching(calls: pd.DataFrame, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    names = calls["name"].cat
    return np.array([bool(pattern.search(name)) for name in names.categories], dtype=bool)[names.codes]


class LaunchTimes:
    """When the host launched each piece of GPU work, and which thread did.

    Correlation ids rise with time within a process, and repeat across processes. Work whose own call was not traced
    takes the time of the call before it. Work with no id, or in a process with no calls, takes its own start.
    """

    def __init__(self, calls: pd.DataFrame) -> None:
        processes, ids, starts, threads = (
            calls[key].to_numpy() for key in ("process", "correlation", "start", "thread")
        )
        self._calls, numbered = {}, ids > 0
        for process in pd.unique(processes[numbered]):
            rows = np.flatnonzero((processes == process) & numbered)
            rows = rows[np.argsort(ids[rows], kind="stable")]
            self._calls[process] = [column[rows] for column in (ids, starts, threads)]
            own_ids, *columns = self._calls[process]
            # Of the calls that share an id, a search finds the last. It takes the least of their values.
            earlier = np.flatnonzero(own_ids[:-1] == own_ids[1:])
            last = np.searchsorted(own_ids, own_ids[earlier], side="right") - 1
            for column in columns:
                np.minimum.at(column, last, column[earlier])

    def added_to(self, work: pd.DataFrame) -> pd.DataFrame:
        launched = work["start"].to_numpy().copy()
        thread, correlation = np.full(len(work), UNKNOWN), work["correlation"].to_numpy()
        for process, (ids, starts, threads) in self._calls.items():
            rows = (work["process"] == process).to_numpy() & (correlation > 0)
            before = np.searchsorted(ids, correlation[rows], side="right") - 1
            launched[rows] = np.where(before >= 0, starts[before], BEFORE_CAPTURE)
            thread[rows] = threads[before]
        return work.assign(launched=launched, thread=thread)
