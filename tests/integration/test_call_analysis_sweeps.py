"""Whose work a launch is when calls overlap, on real captures and against brute force."""

import random
from pathlib import Path

import pytest
from call_traces import call, on, runs, window
from support import check_known_calls, unpack
from traces import analyse, kernel, own

from stepsight import Summary, summarize
from stepsight.trackers.scalars import scalars


@pytest.mark.parametrize("kind", ["pt.trace.json", "sqlite"])
@pytest.mark.parametrize("mode", ["loop", "batch"])
def test_real_captures(mode, kind):
    summary = summarize(unpack(f"calls-{mode}.{kind}"))
    check_known_calls(summary.to_dict(), shared=mode == "batch")
    assert ("kernels per call" if mode == "loop" else "kernels in the window") in repr(summary)
    assert scalars(summary, "s")["s/h2d_bytes_per_call"] == 2**20
    assert Summary.load(summary.save(Path())[0]) == summary
    assert summarize(f"calls-{mode}.{kind}", whole=True).gpu.kernel_count >= summary.gpu.kernel_count


@pytest.mark.parametrize("seed", range(25))
def test_figures_per_call_against_brute_force(seed):
    rng = random.Random(seed)
    times = iter(rng.sample(range(1, 1000), 999))
    spans = sorted(sorted((next(times), next(times))) for _ in range(rng.randint(1, 12)))
    first = rng.randrange(len(spans))
    counted = range(first, rng.randint(first + 1, len(spans)))
    events = window(first, len(counted), 2000)
    phases = {}
    for number, (start, end) in enumerate(spans):
        phases[number] = sorted(rng.uniform(start, end) for _ in range(2))
        events += call(number, start, end) + runs(100 + number, number, start, end)
        events += own("mine", *phases[number], number=number)
    events += on(1, own("batch", 300.5, 700.5))

    total = shared = part = in_mine = in_batch = 0
    for _ in range(60):
        at, length = next(times), rng.randint(1, 9)
        open_calls = [number for number, (start, end) in enumerate(spans) if start < at < end]
        owner = rng.choice([None, *open_calls])
        events += on(1 if owner is None else 100 + owner, kernel(at, at, at + length))
        owners = open_calls if owner is None else [owner]
        if ours := sum(each in counted for each in owners):
            total += length
            shared += length * (owner is None)
            part += length * ours / len(owners)
            in_batch += length * ours / len(owners) * (owner is None and 300.5 < at < 700.5)
            in_mine += length * (owner is not None and phases[owner][0] < at < phases[owner][1])
    summary = analyse(events)
    serving = summary.serving
    per_call = {name: phase.gpu_ms * len(counted) for name, phase in serving.phases.items()}
    assert (summary.steps.first, summary.steps.count) == (first, len(counted))
    assert (summary.gpu.kernel_ms, serving.shared_gpu_ms) == (total, shared)
    assert serving.gpu_ms_per_call * len(counted) == pytest.approx(part, abs=1e-3)
    assert per_call.get("batch", 0) == pytest.approx(in_batch, abs=1e-3)
    if "batch" in per_call:
        assert per_call["mine"] == pytest.approx(in_mine, abs=1e-3)
