"""Predicted gains against what the fixes really win. Run with -s to see them side by side."""

import itertools
import time

import pytest
import torch
from support import EXAMPLES, PYTHON, run, windows

import stepsight


def test_the_slow_examples_top_finding_helps_three_times_over(tmp_path):
    fixes, runs = [], []
    for attempt in range(4):
        (folder := tmp_path / str(attempt)).mkdir()
        done = run(PYTHON, EXAMPLES / "slow_training.py", *fixes, cwd=folder)
        (summary,) = windows(folder / "stepsight-out")
        print(done.stderr[done.stderr.find("stepsight:") :])
        runs.append((summary["steps"]["baseline_ms"], summary["findings"][:1]))
        fixes += [f"--fix={finding['id']}" for finding in summary["findings"][:1]]
    ratios = []
    for (before, (top,)), (after, _) in itertools.pairwise(runs):
        predicted = top["lost_ms"] / 5
        print(f"{top['id']}: {before:.1f} to {after:.1f} ms, predicted {predicted:.1f}, won {before - after:.1f}")
        ratios.append((before - after) / predicted)
    assert all(0.5 <= ratio <= 2 for ratio in ratios)


def ones(*shape):
    return torch.ones(*shape, device="cuda", dtype=torch.bfloat16)


def syncing(fixed):
    big, small = ones(8192, 8192), ones(8)

    def step():
        for _ in range(4):
            total = (big @ big)[0, 0]
            if not fixed:
                total.item()
            for _ in range(80):
                small.add_(1)

    return step


def pageable(fixed):
    big, batch = ones(8192, 8192), torch.empty(2**27, dtype=torch.uint8).fill_(1)
    batch = batch.pin_memory() if fixed else batch
    return lambda: (batch.to("cuda", non_blocking=fixed), [big @ big for _ in range(5)])


def unhidden(fixed):
    big, batch = ones(8192, 8192), torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    target, stream = batch.cuda(), torch.cuda.Stream() if fixed else torch.cuda.current_stream()

    def step():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            target.copy_(batch, non_blocking=True)
        for _ in range(8):
            big @ big

    return step


def launching(fixed):
    small = ones(64, 64)

    def step():
        for _ in range(1000):
            small @ small  # Products, which fusing can't make fewer.

    step()
    if not fixed:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def misaligned(fixed):
    a, b = ones(8192, 4096), ones(4096, 8192 if fixed else 8191)
    return lambda: [a @ b for _ in range(4)]


def step_ms(step):
    for _ in range(2):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(30):
            step()
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / 30 * 1e3


@pytest.mark.parametrize(
    ("make", "finding", "named"),
    [
        (launching, "launch-bound", "1,000 kernels"),
        (syncing, "host-sync", "test_gains.py:"),
        (pageable, "pageable-copy", "128.0 MiB"),
        (unhidden, "exposed-copy", "256.0 MiB"),
        (misaligned, "misaligned-matmul", "`aten::mm` on `bfloat16 [8192, 4096], [4096, 8191]`"),
    ],
)
def test_a_planted_fault_is_first_and_its_gain_is_near(make, finding, named):
    before, after, step = step_ms(make(False)), step_ms(make(True)), make(False)
    with stepsight.Profiler(skip=40, count=5, trackers=[]) as profiler:
        for _ in profiler.steps(range(46)):
            step()
    top = profiler.summaries[0].findings[0]
    print(f"{top.id}: {before:.2f} to {after:.2f} ms, predicted {top.lost_ms / 5:.2f}, won {before - after:.2f}")
    assert (top.id, named in top.message) == (finding, True)
    assert 0.5 <= (before - after) / (top.lost_ms / 5) <= 2
