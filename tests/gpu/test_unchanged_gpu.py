"""An unchanged plain loop under `stepsight run`, against the same loop with `Profiler`."""

import pytest
from support import JOBS, PYTHON, STEPSIGHT, run, windows

JOB = JOBS / "unchanged_gpu.py"


def window(name, tool, *arguments):
    run(*STEPSIGHT, "run", "--tool", tool, "--out-dir", name, "--", PYTHON, JOB, *arguments)
    (summary,) = windows(name)
    assert (summary["source"]["tool"], summary["steps"]["first"], summary["steps"]["count"]) == (tool, 20, 5)
    return summary


def figures(summary):
    return {
        "step_ms": summary["unprofiled"]["step_ms"],
        "gpu_busy_pct": summary["unprofiled"]["gpu_busy_pct"],
        "kernel_ms": summary["gpu"]["kernel_ms"],
        "h2d_bytes": summary["copies"]["h2d"]["bytes"],
        "mfu_pct": summary["compute"]["mfu_pct"],
        "samples_per_s": summary["throughput"]["samples_per_s"],
        "peak_bytes": summary["memory"]["peak_bytes"],
        **{name: summary["phases"][name]["gpu_ms"] for name in ("forward", "backward", "optimizer")},
    }


@pytest.mark.parametrize(
    ("loop", "tool"), [("tf32", "torch"), ("slow-loader", "torch"), ("scaler", "nsys"), ("compiled", "torch")]
)
def test_it_gets_the_figures_and_findings_of_profiler(loop, tool):
    found, marked = window("found", tool, loop), window("marked", tool, loop, "--profiler")
    findings = [{each["id"]: round(each["lost_pct"], 1) for each in summary["findings"]} for summary in (found, marked)]
    print(loop, tool, figures(found), figures(marked), *findings, sep="\n")
    assert figures(found) == pytest.approx(figures(marked), rel=0.05)
    for one, other in (findings, findings[::-1]):  # A gain near the least that is reported can come and go.
        assert {name for name, lost_pct in one.items() if lost_pct > 5} <= other.keys()


def test_each_replay_of_a_graph_with_an_update_in_it_is_a_step():
    summary = window("found", "torch", "graphed")
    print(summary["unprofiled"], summary["gpu"])
    assert summary["copies"]["h2d"]["count"] == 5
    assert summary["gpu"]["busy_pct"] > 50
