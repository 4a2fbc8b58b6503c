"""Chrome traces as torch.profiler writes them, from 2021 on. Their times are microseconds."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers import tables
from stepsight.readers.range_log import RangeLog, logged_ranges
from stepsight.readers.tables import UNKNOWN, Capture, Device, table, with_launch_times
from stepsight.readers.torch_context import MATRIX_OPERATORS, Sites, matrix_operators

MAX_TRACE_BYTES = 8 * 2**30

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
_OVERFLOWED = "torch stopped tracing CUDA before the window ended, so the GPU figures are too low. Lower count."
# Resident blocks per multiprocessor, which a trace doesn't record.
_MAX_BLOCKS = {(6, 0): 32, (6, 1): 32, (7, 0): 32, (7, 5): 16, (8, 0): 32, (8, 6): 16, (8, 7): 16, (8, 9): 24}
_MAX_BLOCKS |= {(9, 0): 32, (10, 0): 32}


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Raw = Raw(b"{}")


class _Args(Struct, gc=False):
    correlation: int = UNKNOWN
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
    trace_events: list[_Event]
    device_properties: list[_Properties] = []
    distributed_info: _Distributed = field(default_factory=_Distributed)
    stepsight_tool: str = "torch"
    log: RangeLog | None = field(default=None, name=markers.LOG_KEY)
    sites: Sites | None = field(default=None, name="stepsightSites")


def read_trace(path: Path) -> Capture:
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise StepsightError(f"the trace is over {MAX_TRACE_BYTES / 2**30:g} GiB. Capture fewer steps.")
    try:
        text = path.read_text("utf-8-sig", errors="replace")
        trace = msgspec.json.decode(text, type=_Trace | list[_Event], strict=False)
        return _capture(_Trace(trace) if isinstance(trace, list) else trace)
    except (msgspec.ValidationError, OverflowError) as error:
        raise StepsightError(
            f"this JSON is not a torch.profiler trace ({error}). Give a file from export_chrome_trace()."
        ) from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StepsightError(
            f"the trace is cut short or damaged ({error}). Wait until it is fully written, or record it again."
        ) from None


def _capture(trace: _Trace) -> Capture:
    events = defaultdict(list)
    for event in trace.trace_events:
        kind = _KINDS.get((event.cat or "").lower()) if event.ph == "X" and event.dur >= 0 else None
        if kind == "operator":  # Early traces have no category for annotations.
            annotation = event.name.startswith(("ProfilerStep#", markers.LABEL_PREFIX, _LOADER))
            kind = "range" if annotation else "matrix" if event.name in MATRIX_OPERATORS else None
        if kind:
            events[kind].append(event)
    origin = min((event.ts for group in events.values() for event in group), default=0)
    decode_args = msgspec.json.Decoder(_Args, strict=False).decode

    def span(event: _Event) -> tuple[int, int, int]:
        # A trace is of one process: `pid` names a row of the viewer, such as a GPU.
        start = round((event.ts - origin) * 1000)
        return start, start + round(event.dur * 1000), 0

    rows = ((*span(e), decode_args(e.args).correlation, _thread(e), e.name) for e in events["call"])
    calls = table(rows, {**tables.CALLS, "name": "object"})

    def work(kind: str, columns: dict[str, str], details: Any = lambda event, args: ()) -> Any:
        pairs = ((event, decode_args(event.args)) for event in events[kind])
        rows = ((*span(event), args.device, args.correlation, *details(event, args)) for event, args in pairs)
        return with_launch_times(table(rows, columns), calls)

    notes = []
    if trace.log is None:
        marked = any(event.name.startswith(markers.LABEL_PREFIX) for event in events["range"])
        named = ((*span(e), *name, _thread(e)) for e in events["range"] if (name := _range_name(e.name, marked)))
        ranges = table(named, tables.RANGES)
    else:
        clock = [span(event)[:2] for event in events["range"] if event.name == markers.CLOCK]
        ranges = table(logged_ranges(trace.log, clock, set(calls["thread"].unique())), tables.RANGES)
        # The window's last mark comes before a CUDA call of stepsight's own.
        closed = ranges.loc[ranges["name"] == markers.WINDOW_END, "start"]
        if len(calls) and (closed > calls["start"].max()).any():
            notes.append(_OVERFLOWED)
    return Capture(
        tool=trace.stepsight_tool,
        kernels=work("kernel", tables.KERNELS, _kernel_details),
        copies=work("copy", tables.COPIES, _copy_details),
        memsets=work("memset", tables.WORK),
        graphs=work("graph", tables.WORK),
        ranges=ranges,
        samples=table([], tables.SAMPLES),
        devices={each.id: _device(each) for each in trace.device_properties},
        **tables.sort_calls(calls, {name: name for name in calls["name"].unique()}),
        operators=matrix_operators([(e.name, e.args) for e in events["matrix"]], (e.args for e in events["kernel"])),
        sites=None if trace.sites is None else trace.sites.by_time(ranges),
        diagnostics=[],
        notes=notes,
        rank=trace.distributed_info.rank,
        world_size=trace.distributed_info.world_size,
    )


def _thread(event: _Event) -> int:
    """Some versions give a pthread id as a signed number, some without its sign, and some as text."""
    digits = str(event.tid).removeprefix("-")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else UNKNOWN


def _kernel_details(event: _Event, args: _Args) -> tuple[Any, ...]:
    return event.name, *args.grid, *args.block, args.registers, args.shared_bytes


def _copy_details(event: _Event, args: _Args) -> tuple[str | None, int, int]:
    direction = next((value for key, value in _DIRECTIONS.items() if key in event.name), None)
    known = direction == "d2d" or "Pinned" in event.name or "Managed" in event.name
    return direction, args.bytes, 1 if "Pageable" in event.name else 0 if known else UNKNOWN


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
