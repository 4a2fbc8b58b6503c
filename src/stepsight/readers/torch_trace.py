"""Chrome traces as torch.profiler writes them, from 2021 on. Their times are microseconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.progress import Progress
from stepsight.readers import tables
from stepsight.readers.range_log import RangeLog, logged_ranges
from stepsight.readers.tables import UNKNOWN, Capture, Device, LaunchTimes, table
from stepsight.readers.torch_context import MATRIX_OPERATORS, Sites, matrix_operators

MAX_TRACE_BYTES = 8 * 2**30
BATCH_EVENTS = 50_000

_KINDS = {
    "kernel": "kernel",
    **dict.fromkeys(("gpu_memcpy", "memcpy"), "copy"),
    **dict.fromkeys(("gpu_memset", "memset"), "memset"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), "call"),
    "user_annotation": "range",
    **dict.fromkeys(("cpu_op", "operator"), "operator"),
}
_DIRECTIONS = {
    **dict.fromkeys(("HtoD", "HtoA"), "h2d"),
    **dict.fromkeys(("DtoH", "AtoH"), "d2h"),
    **dict.fromkeys(("DtoD", "PtoP", "DtoA", "AtoD", "AtoA"), "d2d"),
}
_LOADER = "enumerate(DataLoader)#"
_ANNOTATIONS = ("ProfilerStep#", markers.LABEL_PREFIX, _LOADER)
_OVERFLOWED = "torch stopped tracing CUDA before the window ended, so the GPU figures are too low. Lower count."
# Resident blocks per multiprocessor, which a trace doesn't record.
_MAX_BLOCKS = {(6, 0): 32, (6, 1): 32, (7, 0): 32, (7, 5): 16, (8, 0): 32, (8, 6): 16, (8, 7): 16, (8, 9): 24}
_MAX_BLOCKS |= {(9, 0): 32, (10, 0): 32}


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Raw = Raw(b"{}")


class _CallArgs(Struct, gc=False):
    correlation: int = UNKNOWN


class _Args(_CallArgs):
    device: int = 0
    bytes: int = UNKNOWN
    grid: tuple[int, int, int] = (UNKNOWN,) * 3
    block: tuple[int, int, int] = (UNKNOWN,) * 3
    registers: int = field(default=UNKNOWN, name="registers per thread")
    shared_bytes: int = field(default=UNKNOWN, name="shared memory")


class _Properties(Struct, rename="camel"):
    id: int = 0
    name: str = ""
    compute_major: int = 0
    compute_minor: int = 0
    max_threads_per_multiprocessor: int = 0
    regs_per_multiprocessor: int | None = None
    shared_mem_per_multiprocessor: int | None = None


class _Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class _Trace(Struct, rename="camel"):
    trace_events: list[Raw]
    device_properties: list[_Properties] = []
    distributed_info: _Distributed = field(default_factory=_Distributed)
    schema_version: int = 1
    stepsight_tool: str = "torch"
    log: RangeLog | None = field(default=None, name=markers.LOG_KEY)
    sites: Sites | None = field(default=None, name="stepsightSites")


def read_trace(path: Path) -> Capture:
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise StepsightError(f"the trace is over {MAX_TRACE_BYTES / 2**30:g} GiB. Capture fewer steps.")
    try:
        text = str(np.fromfile(path, np.uint8).data, "utf-8-sig", "replace")  # numpy's large pages fill faster.
        trace = msgspec.json.decode(text, type=_Trace | list[Raw], strict=False)
        return _capture(_Trace(trace) if isinstance(trace, list) else trace)
    except (msgspec.ValidationError, OverflowError) as error:
        raise StepsightError(
            f"this JSON is not a torch.profiler trace ({error}). Give a file from export_chrome_trace()."
        ) from None
    except RecursionError:
        raise StepsightError("this JSON nests hundreds of levels deep, so it is not a torch.profiler trace.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise StepsightError(
            f"the trace is cut short or damaged ({error}). Wait until it is fully written, or record it again."
        ) from None


def _by_kind(every: list[Raw]) -> dict[str, list[_Event]]:
    """Events are decoded one by one, since most are operators that need not stay in memory."""
    decode = msgspec.json.Decoder(_Event, strict=False).decode
    kind_of, events = cache(lambda category: _KINDS.get((category or "").lower())), defaultdict(list)
    with Progress("reading", "events") as progress:
        for start in range(0, len(every), BATCH_EVENTS):
            for event in map(decode, every[start : start + BATCH_EVENTS]):
                if (kind := kind_of(event.cat)) == "operator":  # Early traces have no category for annotations.
                    name = event.name
                    kind = "matrix" if name in MATRIX_OPERATORS else "range" if name.startswith(_ANNOTATIONS) else None
                if kind and event.ph == "X" and event.dur >= 0:
                    events[kind].append(event)
            progress.update(min(start + BATCH_EVENTS, len(every)), len(every))
    return events


def _column(rows: Sequence[Struct], name: str, dtype: Any = np.int64) -> NDArray[Any]:
    return np.fromiter(map(attrgetter(name), rows), dtype, len(rows))


def _timed(events: list[_Event], origin: float) -> pd.DataFrame:
    """A trace is of one process: `pid` names a row of the viewer, such as a GPU."""
    since, lasting = _column(events, "ts", float) - origin, _column(events, "dur", float)
    with np.errstate(over="ignore"):
        tables.check_times((since + lasting) * 1000)
    start = (since * 1000).round().astype(np.int64)
    return pd.DataFrame({"start": start, "end": start + (lasting * 1000).round().astype(np.int64), "process": 0})


def _arguments(events: list[_Event], kind: type[_CallArgs]) -> list[_CallArgs]:
    return list(map(msgspec.json.Decoder(kind, strict=False).decode, map(attrgetter("args"), events)))


def _names(events: list[_Event]) -> pd.Categorical[str]:
    keys: dict[str, int] = {}
    codes = np.fromiter((keys.setdefault(event.name, len(keys)) for event in events), np.int64, len(events))
    return pd.Categorical(list(keys)).take(codes)


def _calls(events: list[_Event], origin: float) -> pd.DataFrame:
    codes, threads = pd.factorize(_column(events, "tid", object))
    return _timed(events, origin).assign(
        correlation=_column(_arguments(events, _CallArgs), "correlation"),
        thread=np.array([_thread(tid) for tid in threads], np.int64)[codes],
        name=_names(events),
    )


def _work(kind: str, events: list[_Event], origin: float) -> pd.DataFrame:
    args = _arguments(events, _Args)
    columns: dict[str, Any] = {name: _column(args, name) for name in ("device", "correlation")}
    if kind == "kernel":
        columns["name"] = _names(events)
        for name, axes in (("grid", tables.GRID), ("block", tables.BLOCK)):
            sizes = np.fromiter(chain.from_iterable(map(attrgetter(name), args)), np.int64, 3 * len(args))
            columns |= zip(axes, sizes.reshape(-1, 3).T, strict=True)
        columns |= {name: _column(args, name) for name in ("registers", "shared_bytes")}
    elif kind == "copy":
        details = table((_copy_details(event.name) for event in events), {"direction": "object", "pageable": "int64"})
        columns |= {"direction": details["direction"], "bytes": _column(args, "bytes"), "pageable": details["pageable"]}
    return _timed(events, origin).assign(**columns)


def _capture(trace: _Trace) -> Capture:
    events = _by_kind(trace.trace_events)
    trace.trace_events.clear()
    origin = min((min(map(attrgetter("ts"), group)) for group in events.values() if group), default=0)
    calls = _calls(events["call"], origin)
    launch_times = LaunchTimes(calls)
    kernels, copies, memsets, graphs = (
        launch_times.added_to(_work(kind, events[kind], origin)) for kind in ("kernel", "copy", "memset", "graph")
    )
    spans = list(zip(events["range"], _timed(events["range"], origin).itertuples(index=False), strict=True))
    notes = [tables.NEWER_SCHEMA.format(trace.schema_version, 1)] * (trace.schema_version > 1)
    if trace.log is None:
        marked = any(event.name.startswith(markers.LABEL_PREFIX) for event in events["range"])
        named = ((*span, *name, _thread(e.tid)) for e, span in spans if (name := _range_name(e.name, marked)))
        ranges = table(named, tables.RANGES)
    else:
        clock = [span[:2] for event, span in spans if event.name == markers.CLOCK]
        ranges = table(logged_ranges(trace.log, clock, set(calls["thread"].unique())), tables.RANGES)
        # The window's last mark comes before a CUDA call of stepsight's own.
        closed = ranges.loc[ranges["name"] == markers.WINDOW_END, "start"]
        if len(calls) and (closed > calls["start"].max()).any():
            notes.append(_OVERFLOWED)
    return Capture(
        tool=trace.stepsight_tool,
        kernels=kernels,
        copies=copies,
        memsets=memsets,
        graphs=graphs,
        ranges=ranges,
        samples=table([], tables.SAMPLES),
        devices={each.id: _device(each) for each in trace.device_properties},
        **tables.sort_calls(calls),
        operators=matrix_operators([(e.name, e.args) for e in events["matrix"]], (e.args for e in events["kernel"])),
        sites=None if trace.sites is None else trace.sites.by_time(ranges),
        diagnostics=[],
        notes=notes,
        rank=trace.distributed_info.rank,
        world_size=trace.distributed_info.world_size,
    )


def _thread(tid: int | str) -> int:
    """Some versions give a pthread id as a signed number, some without its sign, and some as text."""
    digits = str(tid).removeprefix("-")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else UNKNOWN


def _copy_details(name: str) -> tuple[str | None, int]:
    direction = next((value for key, value in _DIRECTIONS.items() if key in name), None)
    known = direction == "d2d" or "Pinned" in name or "Managed" in name
    return direction, 1 if "Pageable" in name else 0 if known else UNKNOWN


def _range_name(label: str, marked: bool) -> tuple[str, int, bool] | None:
    if label.startswith(markers.LABEL_PREFIX):
        name, number = markers.from_label(label)
        return name, UNKNOWN if number is None else number, True
    if marked and label.startswith((_LOADER, "Optimizer.", "DistributedDataParallel.")):
        return None  # torch's own annotations repeat stepsight's phases.
    return "data" if label.startswith(_LOADER) else label, UNKNOWN, False


def _device(found: _Properties) -> Device:
    return Device(
        name=found.name or f"GPU {found.id}",
        major=found.compute_major or None,
        warps=found.max_threads_per_multiprocessor // 32 or None,
        blocks=_MAX_BLOCKS.get((found.compute_major, found.compute_minor)),
        registers=found.regs_per_multiprocessor,
        shared_bytes=found.shared_mem_per_multiprocessor,
    )
