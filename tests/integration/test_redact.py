"""Secrets that nsys takes from other processes, on real reports."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import PYTHON, files_holding, query, script

from stepsight import summarize
from stepsight.capture.nsys import redact
from stepsight.capture.nsys.redact.report import redact_report
from stepsight.system.tools import tool_environment

JOB = """
    import nvtx
    for index in range(20_000):  # Enough for many chunks.
        with nvtx.annotate("step"), nvtx.annotate(f"lr={index % 3}"):
            pass
"""


@pytest.fixture
def raw(nsys, token):
    """A report from an nsys with a clean environment, while bystanders hold the token in three ways."""
    bystanders = [
        subprocess.Popen([shutil.which("sleep"), "600"], env={"COLOUR": token}),
        subprocess.Popen(
            [PYTHON, "-c", "import time; time.sleep(600)", token], env={"STEPSIGHT_LAUNCH": "{}", "A": token}
        ),
        subprocess.Popen([f"server --key {token}", "600"], executable=shutil.which("sleep")),
    ]
    Path("raw").mkdir(), Path("out").mkdir()
    command = [nsys, "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "-o", "raw/a", PYTHON, script(JOB)]
    subprocess.run(
        command,
        env=tool_environment() | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
        check=True,
        capture_output=True,
    )
    for process in bystanders:
        process.kill(), process.wait()
    assert {file.suffix for file in files_holding(token, "raw", nsys)} >= {".sqlite", ".text"}
    os.rename("raw/a.sqlite", "before.sqlite")
    return Path("raw/a.nsys-rep")


def test_the_report_loses_its_secrets_and_nothing_else(raw, token, nsys):
    assert redact.publish(raw, Path("out/a.nsys-rep"), notes := []) == Path("out/a.nsys-rep")
    assert (files_holding(token, "out", nsys), raw.exists(), notes) == ([], False, [])
    for table in ("NVTX_EVENTS", "ThreadNames", "DIAGNOSTIC_EVENT"):
        assert query("out/a.sqlite", f"select * from {table}") == query("before.sqlite", f"select * from {table}")
    assert summarize("out/a.nsys-rep").phases == summarize("before.sqlite").phases
    assert set(summarize("out/a.nsys-rep").phases) == {"lr=0", "lr=1", "lr=2"}


def test_an_unknown_layout_leaves_only_a_cleaned_export(raw, token, nsys, monkeypatch):
    monkeypatch.setattr("stepsight.capture.nsys.redact.report._PROCESS_EVENT", 9999)
    kept = redact.publish(raw, Path("out/a.nsys-rep"), notes := [])
    assert list(Path("out").iterdir()) == [kept] == [Path("out/a.sqlite")]
    assert (files_holding(token, "out", nsys), raw.exists()) == ([], False)
    assert summarize(kept).phases == summarize("before.sqlite").phases
    assert "only a cleaned SQLite export" in notes[0]


def test_a_report_that_is_not_understood_is_never_passed(raw):
    report = raw.read_bytes()
    for damaged in (b"", report[:-1], report[:5000] + report[6000:], report.replace(b"QDTEXT00", b"QDTEXT01")):
        with pytest.raises(ValueError):
            redact_report(damaged, b"STEPSIGHT_LAUNCH=")
    with pytest.raises(ValueError, match="unknown place"):
        redact_report(report, b"lr=1")
