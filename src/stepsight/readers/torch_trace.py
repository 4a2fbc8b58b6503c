"""Chrome traces as torch.profiler writes them, from 2021 on. Their times are microseconds."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw, Struct, field

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers import json_array, raw_strings, tables
from stepsight.readers.range_log import RangeLog, logged_ranges
from stepsight.readers.tables import UNKNOWN, Capture, Device, LaunchTimes, table
from stepsight.readers.torch_events import LOADER, Event, Events
from stepsight.readers.torch_lines import Sites
from stepsight.system.progress import Progress

MAX_TRACE_BYTES = 8 * 2**30
BATCH_EVENTS = 50_000

_DIRECTIONS = {
    **dict.fromkeys(("HtoD", "HtoA"), "h2d"),
    **dict.fromkeys(("DtoH", "AtoH"), "d2h"),
    **dict.fromkeys(("DtoD", "PtoP", "DtoA", "AtoD", "AtoA"), "d2d"),
}
_OVERFLOWED = "torch stopped tracing CUDA before the window ended, so the GPU figures are too low. Lower count."
# Resident blocks per multiprocessor, which a trace doesn't record.
_MAX_BLOCKS = {(6, 0): 32, (6, 1): 32, (7, 0): 32, (7, 5): 16, (8, 0): 32, (8, 6): 16, (8, 7): 16, (8, 9): 24}
_MAX_BLOCKS |= {(9, 0): 32, (10, 0): 32}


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
    """The top level of a trace, with what stepsight adds to its own."""

    trace_events: list[Raw]
    device_properties: list[_Properties] = []
    distributed_info: _Distributed = field(default_factory=_Distributed)
    schema_version: int = 1
    stepsight_tool: str = "torch"
    log: RangeLog | None = field(default=None, name=markers.LOG_KEY)
    sites: Sites | None = field(default=None, name=markers.SITES_KEY)
    is_light: bool = field(default=False, name=markers.LIGHT_KEY)


def read_trace(path: Path) -> Capture:
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise StepsightError(f"the trace is over {MAX_TRACE_BYTES / 2**30:g} GiB. Capture fewer steps.")
    try:
        trace, events = _in_pieces(path) or _at_once(path)
        return _capture(trace, events)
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


def _in_pieces(path: Path) -> tuple[_Trace, Events] | None:
    """None for a short or an odd file, and for a damaged one, since an error has to give its place in the whole."""
    events, decode = Events(), msgspec.json.Decoder(list[Event], strict=False).decode
    with suppress(ValueError, msgspec.DecodeError, OverflowError, RecursionError):
        if rest := json_array.take_out(path, "traceEvents", decode, events.add):
            trace = _document(rest)
            if trace.trace_events and bytes(trace.trace_events.pop(0)) == json_array.TAKEN:
                return trace, _with_rest(events, trace)
    return None


def _at_once(path: Path) -> tuple[_Trace, Events]:
    trace = _document(np.fromfile(path, np.uint8).data)  # numpy's large pages fill faster.
    return trace, _with_rest(Events(), trace)


def _document(content: bytes | memoryview) -> _Trace:
    text = str(content, "utf-8-sig", "replace")
    del content
    utf8 = text.encode()
    del text
    trace: _Trace | list[Raw] = raw_strings.decode(msgspec.json.Decoder(_Trace | list[Raw], strict=False).decode, utf8)
    return _Trace(trace) if isinstance(trace, list) else trace


def _with_rest(events: Events, trace: _Trace) -> Events:
    """Move the events that are still in the trace."""
    every, decode = trace.trace_events, msgspec.json.Decoder(Event, strict=False).decode
    with Progress("reading", "events") as progress:
        for start in range(0, len(every), BATCH_EVENTS):
            events.add(map(decode, every[start : start + BATCH_EVENTS]))
            progress.update(min(start + BATCH_EVENTS, len(every)), len(every))
    every.clear()
    return events


def _capture(trace: _Trace, events: Events) -> Capture:
    found = events.tables()
    calls = found["call"]
    launch_times = LaunchTimes(calls)
    spans = list(found["range"][["start", "end", "process", "name", "thread"]].itertuples(index=False))
    launches, waits = tables.launches_and_waits(calls)
    notes = [tables.NEWER_SCHEMA.format(trace.schema_version, 1)] if trace.schema_version > 1 else []
    if events.unset_times:
        notes.append(tables.UNSET_TIMES.format(events.unset_times))
    if trace.log is None:
        marked = any(label.startswith(markers.LABEL_PREFIX) for label in found["range"]["name"].cat.categories)
        named = ((*span, *name, thread) for *span, label, thread in spans if (name := _range_name(label, marked)))
        ranges = table(named, tables.RANGES)
    else:
        clock = [(start, end) for start, end, _, label, _ in spans if label == markers.CLOCK]
        ranges = table(logged_ranges(trace.log, clock, set(calls["thread"].unique())), tables.RANGES)
        # The window's last mark comes before a CUDA call of stepsight's own.
        closed = ranges.loc[ranges["name"] == markers.WINDOW_END, "start"]
        if len(calls) and (closed > calls["start"].max()).any():
            notes.append(_OVERFLOWED)
    return Capture(
        tool=trace.stepsight_tool,
        kernels=launch_times.added_to(found["kernel"]),
        copies=launch_times.added_to(_copies(found["copy"])),
        memsets=launch_times.added_to(found["memset"].drop(columns="name")),
        graphs=launch_times.added_to(found["graph"].drop(columns="name")),
        ranges=ranges if trace.sites is None else trace.sites.added_to(ranges),
        samples=table([], tables.SAMPLES),
        devices={each.id: _device(each) for each in trace.device_properties},
        launches=launches,
        waits=waits,
        allocations=tables.allocations(calls),
        operators=events.operators.operators(),
        operator_calls=found["operator"].drop(columns="name"),
        traces_operators=not trace.is_light and trace.log is None,
        diagnostics=[],
        notes=notes,
        rank=trace.distributed_info.rank,
        world_size=trace.distributed_info.world_size,
    )


def _copies(copies: pd.DataFrame) -> pd.DataFrame:
    names = copies["name"].cat
    details = table(map(_copy_details, names.categories), {"direction": "object", "pageable": "int64"})
    return copies.drop(columns="name").join(details.take(names.codes.to_numpy()).reset_index(drop=True))


def _copy_details(name: str) -> tuple[str | None, int]:
    direction = next((value for key, value in _DIRECTIONS.items() if key in name), None)
    if "Pageable" in name:
        return direction, 1
    known = direction == "d2d" or "Pinned" in name or "Managed" in name
    return direction, 0 if known else UNKNOWN


def _range_name(label: str, marked: bool) -> tuple[str, int, bool] | None:
    if label.startswith(markers.LABEL_PREFIX):
        name, number = markers.from_label(label)
        return name, UNKNOWN if number is None else number, True
    if marked and label.startswith((LOADER, "Optimizer.", "DistributedDataParallel.")):
        return None  # torch's own annotations repeat stepsight's phases.
    return "data" if label.startswith(LOADER) else label, UNKNOWN, False


def _device(found: _Properties) -> Device:
    return Device(
        name=found.name or f"GPU {found.id}",
        major=found.compute_major or None,
        minor=found.compute_minor,
        warps=found.max_threads_per_multiprocessor // 32 or None,
        blocks=_MAX_BLOCKS.get((found.compute_major, found.compute_minor)),
        registers=found.regs_per_multiprocessor,
        shared_bytes=found.shared_mem_per_multiprocessor,
    )
