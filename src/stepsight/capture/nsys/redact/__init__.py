"""Taking secrets out of a report from `stepsight run`, before it leaves the session's private folder.

When recording starts, nsys copies the environment and arguments of every process that it can read, whoever started
it. Giving nsys a clean environment doesn't prevent that.
"""

from __future__ import annotations

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from stepsight.capture.files import save_report
from stepsight.capture.nsys.redact.report import redact_report
from stepsight.config.launch import LAUNCH_VARIABLE
from stepsight.errors import StepsightError
from stepsight.readers.nsys import export_report

_CANARY = f"{LAUNCH_VARIABLE}=".encode()  # In the job's environment, so in every such report.
_NAMES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": ("demangledName", "shortName"),
    "NVTX_EVENTS": ("textId",),
}


def publish(raw: Path, target: Path, notes: list[str]) -> Path:
    """Move a report to `target` without its secrets. If its layout is unknown, a cleaned export takes its place."""
    export = raw.with_suffix(".sqlite")
    try:
        report = redact_report(raw.read_bytes(), _CANARY)
        save_report(target, lambda file: file.write_bytes(report), raw.parent)
    except ValueError:
        export_report(raw, export)
        _redact_export(export)
        target = target.with_suffix(".sqlite")
        save_report(target, lambda file: shutil.copyfile(export, file), raw.parent)
        notes.append("Secrets can't be removed from this nsys's report, so only a cleaned SQLite export is kept.")
    finally:
        export.unlink(missing_ok=True)
        raw.unlink()
    return target


def _redact_export(export: Path) -> None:
    with closing(sqlite3.connect(export, isolation_level=None)) as db:
        tables = {name for (name,) in db.execute("select name from sqlite_master")}
        used = [
            f"select {column} from {table} where {column} not null"
            for table in _NAMES
            if table in tables
            for column in _NAMES[table]
        ]
        db.execute(
            "update StringIds set value = 'removed' "
            f"where instr(cast(value as blob), cast('=' as blob)) and id not in ({' union '.join(used)})"
        )
        db.execute("vacuum")
    if _CANARY in export.read_bytes():
        raise StepsightError("secrets can't be removed from this nsys's report, so it was deleted. Use --tool torch.")
