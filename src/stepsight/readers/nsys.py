"""Reads Nsight Systems reports and their SQLite exports."""

from __future__ import annotations

import re
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers import tables
from stepsight.readers.database import Database
from stepsight.readers.nsys_versions import recorded_with, why_not_exported
from stepsight.readers.nvtx_operators import OPERATOR_RANGE, read_operators
from stepsight.readers.tables import UNKNOWN, Capture, Device, LaunchTimes, named, table
from stepsight.system.messages import say
from stepsight.system.tools import find_tool, run_tool

EXPORT_TIMEOUT_S = 3600
_SLOW_REPORT_BYTES = 20e6

_SCHEMA = 3  # NVIDIA raises the major version when old queries may break.
_CUPTI = "CUPTI_ACTIVITY_KIND_"
_THREAD_BITS = 2**24 - 1  # Of a globalTid. The rest is the process.
_CALL_COLUMNS = {
    "start": "start",
    "end": "{end}",
    "correlation": "{correlationId}",
    "thread": "{globalTid}",
    "name": "{nameId}",
}
_WORK_COLUMNS = {
    "start": "start",
    "end": "end",
    "process": "{globalPid}",
    "device": "deviceId",
    "correlation": "{correlationId}",
}
_KERNEL_COLUMNS = {
    "name": "demangledName",
    "mangled": "{mangledName}",
    **{f"{part}_{axis}": f"{{{part}{axis.upper()}}}" for part in ("grid", "block") for axis in "xyz"},
    "registers": "{registersPerThread}",
    "shared_bytes": "{staticSharedMemory}",
    "dynamic_bytes": "{dynamicSharedMemory}",
}
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), "h2d"),  # With the array and unified-memory kinds.
    **dict.fromkeys((2, 4, 12), "d2h"),
    **dict.fromkeys((5, 6, 7, 8, 10, 13), "d2d"),
}
_SHARED_WITH_FP16 = "metricName like 'Tensor Active%FP16%'"
_PAGEABLE, _UNKNOWN_MEMORY = 0, (7, UNKNOWN)
_MARK, _PUSH_POP, _START_END, _DOMAIN_CREATE = 34, 59, 60, 75
_LIBRARY_DOMAINS = re.compile(r"(?i)nccl|cccl|cublas(lt)?|cudnn|cusparse|cusolver|cufft|cufile|nvshmem|mpi|ucx")


def read_report(path: Path) -> Capture:
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        report, export = Path(folder, "report.nsys-rep"), Path(folder, "report.sqlite")
        report.symlink_to(path.resolve())  # nsys goes by the file's extension.
        if (size := path.stat().st_size) > _SLOW_REPORT_BYTES:
            say(f"exporting {size / 1e6:.0f} MB with nsys")
        export_report(report, export)
        return read_export(export)


def export_report(report: Path, export: Path) -> None:
    try:
        nsys = find_tool("nsys")
    except StepsightError as error:
        needed = f"nsys {version} or later" if (version := recorded_with(report)) else "nsys"
        raise StepsightError(f"only {needed} can open this report, and {error} Or give its .sqlite export.") from None
    command = (nsys, "export", "--type=sqlite", "--quiet=true", f"--output={export}", str(report))
    done = run_tool(*command, timeout=EXPORT_TIMEOUT_S)
    if done.returncode or not export.exists():
        raise StepsightError(why_not_exported(report, nsys, done.stdout))


def read_export(path: Path) -> Capture:
    for log in (Path(f"{path.resolve()}-{kind}") for kind in ("wal", "journal")):
        if log.is_file() and log.stat().st_size:
            raise StepsightError(
                f"a program is writing to it, or was interrupted: {log.name} holds changes. Close that program, or "
                "make the export again with `nsys export --type sqlite`."
            )
    try:
        return _Export(Database(path)).capture()
    except (sqlite3.Error, ValueError, TypeError, OverflowError) as error:
        raise StepsightError(
            f"the export is cut short, damaged or of an unknown layout ({error}). "
            "Make it again with `nsys export --type sqlite`, or upgrade stepsight if that nsys is newer."
        ) from None


class _Export:
    """Turns the tables of one SQLite export into a `Capture`."""

    def __init__(self, db: Database) -> None:
        if not db.tables & {"StringIds", "NVTX_EVENTS", _CUPTI + "KERNEL"}:
            raise StepsightError("this database is not an nsys export. Make one with `nsys export --type sqlite`.")
        self._db, self._rows = db, db.rows
        self._strings = dict(self._rows("StringIds", "id, cast(value as text)", "value is not null"))
        # `--ts-normalize` gives times since 1970, which a float can't hold to the nanosecond.
        timed, large = (_CUPTI + "RUNTIME", _CUPTI + "KERNEL", "NVTX_EVENTS"), f"rowid < 99 and start > {2**53}"
        self._origin = min((int(start) for name in timed for (start,) in self._rows(name, "start", large)), default=0)
        versions = self._rows("META_DATA_EXPORT", "cast({value} as integer)", "{name} = 'EXPORT_SCHEMA_VERSION_MAJOR'")
        self._notes = [tables.NEWER_SCHEMA.format(major, _SCHEMA) for (major,) in versions if major > _SCHEMA]
        self._unset_times = 0

    def capture(self) -> Capture:
        calls = self._calls()
        launch_times = LaunchTimes(calls)
        launches, waits = tables.launches_and_waits(calls)
        allocations = tables.allocations(calls)
        del calls
        kernels = self._work("KERNEL", _KERNEL_COLUMNS)
        kernels["shared_bytes"] += kernels.pop("dynamic_bytes")
        symbols = self._symbols(kernels["name"], kernels.pop("mangled"))
        kernels["name"] = named(kernels["name"], self._strings, "(unnamed)")
        kernels = launch_times.added_to(kernels)
        ranges, operator_ranges = self._ranges()
        operators, operator_calls, kernels["operator_id"] = read_operators(operator_ranges, kernels)
        capture = Capture(
            tool="nsys",
            kernels=kernels,
            copies=launch_times.added_to(self._copies()),
            memsets=launch_times.added_to(self._work("MEMSET", {})),
            graphs=launch_times.added_to(self._work("GRAPH_TRACE", {})),
            ranges=ranges,
            samples=self._samples(),
            samples_include_fp16=bool(self._rows("TARGET_INFO_GPU_METRICS", "1", _SHARED_WITH_FP16)),
            devices=self._devices(),
            launches=launches,
            waits=waits,
            allocations=allocations,
            diagnostics=[text for (text,) in self._rows("DIAGNOSTIC_EVENT", "distinct text", "{severity} in (2, 3)")],
            notes=self._notes,
            symbols=symbols,
            operators=operators,
            operator_calls=operator_calls,
        )
        if self._unset_times:
            capture.notes.append(tables.UNSET_TIMES.format(self._unset_times))
        return capture

    def _table(self, name: str, columns: dict[str, str], where: str = "") -> pd.DataFrame:
        return self._frame(columns, self._db.integers(name, list(columns.values()), where))

    def _frame(self, columns: dict[str, str], values: NDArray[np.int64]) -> pd.DataFrame:
        return self._from_origin(pd.DataFrame(dict(zip(columns, values, strict=True)), copy=False))

    def _from_origin(self, rows: pd.DataFrame) -> pd.DataFrame:
        # CUPTI gives 0 for a time that it could not collect. Counted from the session's start, that is decades ago.
        if (unset := (rows["start"] == 0) | (rows["start"] < -(2**53))).any():
            rows = rows[~unset].reset_index(drop=True)
            self._unset_times += int(unset.sum())
        for name in sorted({"start", "end"}.intersection(rows)):
            tables.check_times(rows[name].to_numpy())
            if self._origin:
                rows[name] -= self._origin
        return rows

    def _calls(self) -> pd.DataFrame:
        calls = dict(self._table(_CUPTI + "RUNTIME", _CALL_COLUMNS).items())
        ids, name = calls["thread"].to_numpy(), named(calls["name"], self._strings, "")
        return pd.DataFrame({**calls, "process": ids >> 24, "thread": ids & _THREAD_BITS, "name": name}, copy=False)

    def _work(self, kind: str, more: dict[str, str]) -> pd.DataFrame:
        columns = _WORK_COLUMNS | more
        work = self._frame(columns, self._db.spans(_CUPTI + kind, list(columns.values())))
        work["process"] = work["process"].to_numpy() >> 24
        # deviceId is the process's own CUDA ordinal, which CUDA_VISIBLE_DEVICES renumbers.
        ordinal, pid = work["device"].copy(), work["process"] % 2**24
        for gpu, cuda, owner in self._rows("TARGET_INFO_CUDA_DEVICE", "{gpuId}, {cudaId}, {pid}", "{gpuId} >= 0"):
            if gpu != cuda:
                work.loc[(ordinal == cuda) & (pid == owner), "device"] = gpu
        return work

    def _symbols(self, names: pd.Series[int], mangled_names: pd.Series[int]) -> dict[str, set[str]]:
        symbols: dict[str, set[str]] = {}
        for name, mangled in pd.concat([names, mangled_names], axis=1).drop_duplicates().itertuples(index=False):
            if name in self._strings and mangled in self._strings:
                symbols.setdefault(self._strings[name], set()).add(self._strings[mangled])
        return symbols

    def _copies(self) -> pd.DataFrame:
        columns = {"direction": "copyKind", "bytes": "bytes", "source": "{srcKind}", "target": "{dstKind}"}
        copies = self._work("MEMCPY", columns)
        direction = copies["direction"].map(_DIRECTIONS).astype(object)
        host_kind = copies.pop("source").where(direction == "h2d", copies.pop("target"))
        pageable = np.where(host_kind.isin(_UNKNOWN_MEMORY), UNKNOWN, host_kind == _PAGEABLE)
        return copies.assign(direction=direction, pageable=pageable)

    def _ranges(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The job's and stepsight's, and those of torch's operators."""
        events = self._rows(
            "NVTX_EVENTS",
            "eventType, start, end, {globalTid} >> 24, {domainId}, text, {textId}, "
            "max({int64Value}, {uint64Value}, {int32Value}, {uint32Value}), " + f"{{globalTid}} & {_THREAD_BITS}",
        )
        domains = {
            (process, domain): text or self._strings.get(key, "")
            for kind, _, _, process, domain, text, key, _, _ in events
            if kind == _DOMAIN_CREATE
        }
        rows, operators = [], []
        unfinished = False
        for kind, start, end, process, domain_id, text, key, number, thread in events:
            name, domain = text or self._strings.get(key, ""), domains.get((process, domain_id), "")
            own = domain == markers.DOMAIN
            if kind == _MARK and own:
                rows.append((start, start, process, name, number, True, thread))
            elif kind not in (_PUSH_POP, _START_END) or not name:
                continue
            elif end is None or end < start:
                if not own:
                    unfinished = True
            elif OPERATOR_RANGE.search(name):
                operators.append((start, end, process, name, number, False, thread))
            elif not _LIBRARY_DOMAINS.fullmatch(domain):
                rows.append((start, end, process, name, number, own, thread))
        if unfinished:
            self._notes.append("NVTX ranges that were still open when recording stopped are left out.")
        return self._from_origin(table(rows, tables.RANGES)), self._from_origin(table(operators, tables.RANGES))

    def _samples(self) -> pd.DataFrame:
        metrics = self._rows("TARGET_INFO_GPU_METRICS", "typeId, metricId", "metricName like 'Tensor Active%'")
        chosen = dict(sorted(metrics, reverse=True)).items()  # Some chips list more than one.
        where = " or ".join(f"(metricId = {int(metric)} and typeId = {int(source)})" for source, metric in chosen)
        columns = {"start": "timestamp", "device": "typeId & 255", "tensor_pct": "value"}
        return self._table("GPU_METRICS", columns, where or "0").astype(tables.SAMPLES)

    def _devices(self) -> dict[int, Device]:
        rows = self._rows(
            "TARGET_INFO_GPU",
            "{id}, {name}, {computeMajor}, {maxWarpsPerSm}, {maxBlocksPerSm}, {maxRegistersPerSm}, {maxShmemPerSm}, "
            "{computeMinor}",
            "{id} >= 0 and typeof({name}) = 'text'",
        )
        return {key: Device(name, *(n if n > 0 else None for n in limits)) for key, name, *limits in rows}
