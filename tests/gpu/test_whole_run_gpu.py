"""A GPU-bound loop whose CPU runs ahead, and syncs every 20 steps to log. Run with -s to see the runs."""

import gc
import time
from pathlib import Path

import pytest
import torch
from msgspec.structs import asdict

from stepsight import Profiler
from stepsight.report.run import run_text
from stepsight.summary.run import Run

STEPS = 400


class SlowToSave:
    def __reduce__(self):
        time.sleep(1)
        return int, ()


def train(out_dir, at_step=lambda step: None):
    """A step is one long product: about 20 ms on an H100, whatever TF32 is set to."""
    matrix = torch.randn(8192, 8192, dtype=torch.float64, device="cuda")
    (matrix @ matrix).sum().item()
    gc.collect()  # Or a full collection could fall due in the run.
    began = time.perf_counter()
    with Profiler(skip=None, out_dir=out_dir, trackers=[]) as profiler:
        for step in range(STEPS):
            with profiler.step():
                loss = (matrix @ matrix).sum()
            if step % 20 == 19:
                loss.item()
            at_step(step)
    wall_s = time.perf_counter() - began
    (whole,) = map(Run.load, Path(out_dir).glob("run-*.json"))
    print(f"{run_text(whole)}\nThe test's own clock: {wall_s:.3f} s")
    assert sum(asdict(whole.time).values()) == pytest.approx(wall_s, rel=0.02)
    return whole


def test_waiting_for_the_gpu_is_no_stall():
    whole = train("healthy")
    assert (whole.stalls, whole.trends) == ([], [])
    assert whole.time.steps > 0.95 * whole.wall_s


def test_planted_stalls_and_a_leak_are_found():
    leaked = []

    def at_step(step):
        leaked.append(torch.empty(2**24, dtype=torch.uint8, device="cuda"))
        if step == 65:
            time.sleep(2)
        if step == 125:
            torch.save(SlowToSave(), "saved.pt")

    torch.cuda.reset_peak_memory_stats()  # An earlier test's peak would hide the leak.
    whole = train("planted", at_step)
    assert [(stall.step, stall.part) for stall in whole.stalls] == [(65, "steps"), (125, "checkpoint")]
    assert whole.stalls[0].cause.endswith(" in at_step")
    assert [trend.name for trend in whole.trends] == ["gpu_memory_bytes"]
