"""Exact counts from each way of capturing."""

import csv
import io

import pytest
from support import JOBS, PYTHON, ROOT, STEPSIGHT, run, windows

import stepsight

JOB = (PYTHON, JOBS / "known_work.py")


def check(summary):
    assert (summary["steps"]["first"], summary["steps"]["count"]) == (20, 4)
    assert [(k["count"], k["tensor_core"]) for k in sorted(summary["kernels"], key=lambda k: k["count"])] == [
        (4, True),
        (12, False),
    ]
    h2d = summary["copies"]["h2d"]
    assert (h2d["count"], h2d["bytes"], h2d["pageable_bytes"]) == (4, 32 * 2**20, 0)
    assert summary["phases"]["compute"]["gpu_ms"] == summary["gpu"]["kernel_ms"]
    assert summary["window_ms"] >= summary["gpu"]["kernel_ms"] + h2d["ms"]
    assert summary["steps"]["baseline_ms"] > 0
    assert not any("lost" in note or "late" in note for note in summary["notes"])


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_eager_paused_and_graphed_loops(tool, nsys):
    done = run(*STEPSIGHT, "run", "--tool", tool, "--", *JOB, "eager", "paused", "graphed")
    print(done.stderr)
    for name in ("eager", "paused", "graphed"):
        (summary,) = windows(name)
        assert summary["source"]["tool"] == tool
        check(summary)
    assert windows("paused")[0]["steps"]["paused_ms"] > windows("paused")[0]["window_ms"]


def test_the_window_triggers_the_users_own_nsys(nsys):
    run(nsys, "profile", f"--command-file={ROOT / 'integrations/nsys/window.args'}", "-o", "own", *JOB, "eager")
    check(stepsight.summarize("own.nsys-rep").to_dict())
    assert stepsight.summarize("own.nsys-rep", whole=True).gpu.kernel_count == 16


def test_the_window_triggers_the_users_own_ncu(ncu):
    options = ("--profile-from-start", "off", "--clock-control", "none", "--metrics", "gpu__time_duration.sum")
    run(ncu, *options, "--csv", "--log-file", "own.csv", *JOB, "eager")
    with open("own.csv") as file:
        rows = csv.DictReader(io.StringIO("".join(line for line in file if not line.startswith("=="))))
    assert len(list(rows)) == 16


def test_doctor_sees_the_gpu_and_its_kernels(nsys):
    said = run(*STEPSIGHT, "doctor").stdout
    print(said)
    assert "ok    GPU " in said
    assert "with its kernels" in said
