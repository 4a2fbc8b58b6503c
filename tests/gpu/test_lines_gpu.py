"""Planted reasons for an idle GPU are each named."""

import time
from statistics import median

import torch
from support import JOBS, PYTHON, STEPSIGHT, planted_line, run, windows

from stepsight.capture.line_sampler import LineSampler

PLANTED = JOBS / "planted_gaps.py"


def evidence(folder, id):
    (summary,) = windows(folder)
    return next(finding["evidence"] for finding in summary["findings"] if finding["id"] == id)


def test_slow_python_a_hold_of_the_gil_and_slow_loaders_are_named():
    done = run(PYTHON, PLANTED, "python", "gil", "missing", "too few", "uneven")
    print(done.stderr)
    assert evidence("python", "launch-bound")["line"] == planted_line(PLANTED, "python") + "slow_python"
    assert evidence("gil", "launch-bound")["line"] == planted_line(PLANTED, "gil") + "hold_the_gil"
    assert evidence("gil", "launch-bound")["steps_with_gaps"] == 1
    assert evidence("missing", "input-stall")["line"] == planted_line(PLANTED, "missing") + "__getitem__"
    for case in ("python", "gil", "missing"):
        assert f"Line: {planted_line(PLANTED, case)}" in done.stderr
    for case in ("missing", "too few", "uneven"):
        assert evidence(case, "input-stall")["workers"] == case


def test_a_hold_of_the_gil_is_named_under_nsys(nsys):
    done = run(*STEPSIGHT, "run", "--tool", "nsys", "--out-dir", "out", "--", PYTHON, PLANTED, "gil")
    print(done.stderr)
    assert evidence("out", "launch-bound")["line"] == planted_line(PLANTED, "gil") + "hold_the_gil"


def test_the_sampler_finds_a_launch_bound_loop_and_its_cost_is_printed():
    ones, seen = torch.ones(8, device="cuda"), []

    def launch():
        began = time.perf_counter()
        for _ in range(20_000):
            ones.add_(1)
        return time.perf_counter() - began

    ratios = []
    for _ in range(9):
        plain = launch()
        sampler = LineSampler(lambda line, late_ns: seen.append(line))
        ratios.append(launch() / plain)
        sampler.stop()
    print(f"The sampler slows a launch-bound loop by {median(ratios) - 1:.1%}.")
    assert max(set(seen), key=seen.count).endswith(" in launch")
