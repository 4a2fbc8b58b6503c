"""The detail step and the budget, on a real GPU."""

import json

import pytest
from support import JOBS, PYTHON, ROOT, STEPSIGHT, run, windows

from stepsight.capture.budget import SPENT

PLANTED = JOBS / "planted_detail.py"


@pytest.mark.parametrize("model", ["eager", "compiled"])
@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_the_detail_names_the_timed_steps_operator_and_line(tool, model, nsys):
    done = run(*STEPSIGHT, "run", "--tool", tool, "--", PYTHON, PLANTED, model)
    print(done.stderr)
    (summary,) = windows()
    findings = {finding["id"]: finding["evidence"] for finding in summary["findings"]}
    assert findings["misaligned-matmul"]["operator"] == "aten::mm"
    assert findings["misaligned-matmul"]["shapes"] == "[4096, 4096], [4096, 4095]"
    line = next(number for number, text in enumerate(PLANTED.read_text().splitlines(), 1) if "waits here" in text)
    assert findings["host-sync"]["line"] == f"planted_detail.py:{line} in <module>"
    assert (summary["steps"]["count"], findings["host-sync"]["syncs"]) == (3, 18)
    assert {"data", "forward"} <= summary["phases"].keys() <= {"data", "forward", "backward"}
    assert done.stdout.split() == (["1", "0"] if model == "compiled" else [])


def large(case, tool="torch"):
    done = run(*STEPSIGHT, "run", "--tool", tool, "--", PYTHON, ROOT / "benchmarks" / "budget.py", case)
    (summary,) = windows()
    print(case, tool, done.stdout, summary["steps"], summary["gpu"], summary["notes"])
    cost = json.loads(done.stdout)
    assert cost["peak_mb"] < 1000
    assert cost["kept_mb"] < 50 + cost["peak_mb"] / 4
    assert summary["gpu"]["kernel_count"] > 0
    return summary, " ".join(summary["notes"])


@pytest.mark.parametrize(
    ("case", "note"),
    [
        ("operators-20000", "Operators and shapes were"),
        ("operators-300000", "0 of 5 steps"),
        ("graphs", "of 5 steps"),
        ("generate", "of 20 calls"),
    ],
)
def test_a_large_window_is_cut_and_summarized(case, note):
    _, notes = large(case)
    assert note in notes
    assert SPENT in notes


def test_under_nsys_only_the_detail_is_cut(nsys):
    summary, notes = large("operators-20000", "nsys")
    assert (summary["steps"]["count"], summary["gpu"]["kernel_count"]) == (5, 100_000)
    assert "only a part of a step" in notes


@pytest.mark.parametrize(("case", "has_detail"), [("vmap-full", False), ("vmap-small", True)])
def test_vmaps_tensors_are_kept_only_where_they_fit(case, has_detail):
    summary, notes = large(case)
    assert (summary["steps"]["count"], "vmap" not in notes) == (5, has_detail)
