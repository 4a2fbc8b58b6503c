"""Nsight Systems reports and their SQLite exports. Any table, and many columns, can be missing from an export."""

from __future__ import annotations

import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers import tables
from stepsight.readers.tables import UNKNOWN, Capture, Device, table, with_launch_times
from stepsight.tools import find_tool, gist, run_tool

EXPORT_TIMEOUT_S = 3600

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_THREAD = "{globalTid} & 16777215"
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), "h2d"),  # With the array and unified-memory kinds.
    **dict.fromkeys((2, 4, 12), "d2h"),
    **dict.fromkeys((5, 6, 7, 8, 10, 13), "d2d"),
}
_PAGEABLE_BY_MEMORY_KIND = {0: 1, 7: UNKNOWN, UNKNOWN: UNKNOWN}
_MARK, _PUSH_POP, _START_END, _DOMAIN_CREATE = 34, 59, 60, 75
_LIBRARY_DOMAINS = re.compile(r"(?i)nccl|cccl|cublas(lt)?|cudnn|cusparse|cusolver|cufft|cufile|nvshmem|mpi|ucx")
_TORCH_OPERATOR = re.compile(r", (op_id|seq) = \d")  # From torch.autograd.profiler.emit_nvtx.


def read_report(path: Path) -> Capture:
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        report, export = Path(folder, "report.nsys-rep"), Path(folder, "report.sqlite")
        report.symlink_to(path.resolve())  # nsys goes by the file's extension.
        export_report(report, export)
        return read_export(export)


def export_report(report: Path, export: Path) -> None:
    try:
        nsys = find_tool("nsys")
    except StepsightError as error:
        raise StepsightError(f"only nsys can open this report, and {error} Or give its .sqlite export.") from None
    command = (nsys, "export", "--type=sqlite", "--quiet=true", f"--output={export}", str(report))
    done = run_tool(*command, timeout=EXPORT_TIMEOUT_S)
    if done.returncode or not export.exists():
        raise StepsightError(
            f"nsys could not export it: {gist(done.stdout)} It may be cut short, or come from a newer nsys: "
            "export it with the nsys that recorded it (`nsys export --type sqlite`)."
        )


def read_export(path: Path) -> Capture:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as db:
            db.text_factory = lambda data: data.decode(errors="replace")
            return _Export(db).capture()
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise StepsightError(
            f"the export is cut short, damaged or of an unknown layout ({error}). "
            "Make it again with `nsys export --type sqlite`."
        ) from None


class _Export:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._tables = {name for (name,) in db.execute("select name from sqlite_master")}
        if not self._tables & {"StringIds", "NVTX_EVENTS", _CUPTI + "KERNEL"}:
            raise StepsightError("this database is not an nsys export. Make one with `nsys export --type sqlite`.")
        self._strings = dict(self._rows("StringIds", "id, value"))
        self._notes: list[str] = []

    def capture(self) -> Capture:
        calls = table(
            self._rows(
                _CUPTI + "RUNTIME", "start, {end}, {globalTid} >> 24, {correlationId}, " + _THREAD + ", {nameId}"
            ),
            {**tables.CALLS, "name": "int64"},
        )
        return Capture(
            tool="nsys",
            kernels=with_launch_times(self._kernels(), calls),
            copies=with_launch_times(self._copies(), calls),
            memsets=with_launch_times(self._work("MEMSET", "", tables.WORK), calls),
            graphs=with_launch_times(self._work("GRAPH_TRACE", "", tables.WORK), calls),
            ranges=self._ranges(),
            samples=self._samples(),
            devices=self._devices(),
            **tables.sort_calls(calls, {key: self._strings.get(key, "") for key in calls["name"].unique()}),
            diagnostics=[text for (text,) in self._rows("DIAGNOSTIC_EVENT", "distinct text", "{severity} in (2, 3)")],
            notes=self._notes,
            symbols=self._symbols(),
        )

    def _rows(self, name: str, columns: str, where: str = "1") -> list[Any]:
        """Query a table that may be absent. A {column} in braces reads as UNKNOWN where it is absent or NULL."""
        if name not in self._tables:
            return []
        present = {row[1] for row in self._db.execute(f"pragma table_info({name})")}
        query = re.sub(
            r"\{(\w+)\}",
            lambda found: f"coalesce({found[1]}, {UNKNOWN})" if found[1] in present else f"({UNKNOWN})",
            f"select {columns} from {name} where {where}",
        )
        return self._db.execute(query).fetchall()

    def _work(self, kind: str, more: str, columns: dict[str, str]) -> pd.DataFrame:
        selected = "start, end, {globalPid} >> 24, deviceId, {correlationId}" + more
        work = table(self._rows(_CUPTI + kind, selected, "end >= start"), columns)
        # deviceId is the process's own CUDA ordinal, which CUDA_VISIBLE_DEVICES renumbers.
        ordinal, pid = work["device"].copy(), work["process"] % 2**24
        for gpu, cuda, owner in self._rows("TARGET_INFO_CUDA_DEVICE", "{gpuId}, {cudaId}, {pid}", "{gpuId} >= 0"):
            if gpu != cuda:
                work.loc[(ordinal == cuda) & (pid == owner), "device"] = gpu
        return work

    def _kernels(self) -> pd.DataFrame:
        more = (
            ", demangledName, {gridX}, {gridY}, {gridZ}, {blockX}, {blockY}, {blockZ}, {registersPerThread}, "
            "{staticSharedMemory} + {dynamicSharedMemory}"
        )
        kernels = self._work("KERNEL", more, tables.KERNELS)
        names = {key: self._strings.get(key, "(unnamed)") for key in kernels["name"].unique()}
        return kernels.assign(name=kernels["name"].map(names))

    def _symbols(self) -> dict[str, set[str]]:
        symbols: dict[str, set[str]] = {}
        for name, mangled in self._rows(_CUPTI + "KERNEL", "distinct demangledName, {mangledName}"):
            if name in self._strings and mangled in self._strings:
                symbols.setdefault(self._strings[name], set()).add(self._strings[mangled])
        return symbols

    def _copies(self) -> pd.DataFrame:
        host_kind = "case when copyKind in (1, 3, 11) then {srcKind} else {dstKind} end"
        copies = self._work("MEMCPY", f", copyKind, bytes, {host_kind}", tables.COPIES)
        return copies.assign(
            direction=copies["direction"].map(_DIRECTIONS),
            pageable=copies["pageable"].map(lambda kind: _PAGEABLE_BY_MEMORY_KIND.get(kind, 0)),
        )

    def _ranges(self) -> pd.DataFrame:
        events = self._rows(
            "NVTX_EVENTS",
            "eventType, start, end, {globalTid} >> 24, {domainId}, text, {textId}, "
            "max({int64Value}, {uint64Value}, {int32Value}, {uint32Value}), " + _THREAD,
        )
        domains = {
            (process, domain): text or self._strings.get(key, "")
            for kind, _, _, process, domain, text, key, _, _ in events
            if kind == _DOMAIN_CREATE
        }
        rows = []
        unfinished = False
        for kind, start, end, process, domain_id, text, key, number, thread in events:
            name, domain = text or self._strings.get(key, ""), domains.get((process, domain_id), "")
            own = domain == markers.DOMAIN
            if kind == _MARK and own:
                rows.append((start, start, process, name, number, True, thread))
            elif kind not in (_PUSH_POP, _START_END) or not name:
                continue
            elif end is None or end < start:
                unfinished |= not own
            elif not _LIBRARY_DOMAINS.fullmatch(domain) and not _TORCH_OPERATOR.search(name):
                rows.append((start, end, process, name, number, own, thread))
        if unfinished:
            self._notes.append("NVTX ranges that were still open when recording stopped are left out.")
        return table(rows, tables.RANGES)

    def _samples(self) -> pd.DataFrame:
        rows = []
        metrics = self._rows("TARGET_INFO_GPU_METRICS", "typeId, metricId", "metricName like 'Tensor Active%'")
        for source, metric in dict(sorted(metrics, reverse=True)).items():  # Some chips list more than one.
            where = f"typeId = {int(source)} and metricId = {int(metric)}"
            rows += self._rows("GPU_METRICS", "timestamp, typeId & 255, value", where)
        return table(rows, tables.SAMPLES)

    def _devices(self) -> dict[int, Device]:
        rows = self._rows(
            "TARGET_INFO_GPU",
            "{id}, {name}, {computeMajor}, {maxWarpsPerSm}, {maxBlocksPerSm}, {maxRegistersPerSm}, {maxShmemPerSm}",
            "{id} >= 0 and typeof({name}) = 'text'",
        )
        return {key: Device(name, *(n if n > 0 else None for n in limits)) for key, name, *limits in rows}
