"""The live step figures against a loop that was measured, with no GPM, as on an A100."""

import math
import time
from pathlib import Path

import pytest
import torch

import stepsight
from stepsight.live import nvml
from stepsight.live.history import read_live_file

WIDTH, ROWS, TOKENS = 4096, 16, 1024


def test_they_match_a_loop_whose_cpu_runs_far_ahead(monkeypatch):
    monkeypatch.setattr(nvml, "has_gpm", lambda *args: False)
    layers = [torch.nn.Embedding(100, WIDTH), *(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))]
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    batch = {"input_ids": torch.randint(100, (ROWS, TOKENS), device="cuda")}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    flops = 4 * 3 * 2 * ROWS * TOKENS * WIDTH**2

    def train():
        model(batch["input_ids"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def measure(steps):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            train()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    measure(100)  # Until the GPU's clock has settled.
    step_s, synchronize, waits, step = measure(150), torch.cuda.synchronize, [], None

    def watched(original):
        return lambda *args, **kwargs: waits.append(step) or original(*args, **kwargs)

    for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
        monkeypatch.setattr(owner, "synchronize", watched(owner.synchronize))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", None)
    with stepsight.Profiler(skip=150, count=3, live_interval_s=1, peak_tflops=1000, trackers=[]) as profiler:
        end = math.inf
        for step, _ in enumerate(profiler.steps([batch] * 20_000)):
            train()
            if step % 200 == 199:  # As a job that logs its loss.
                synchronize()
            if step % 200 == 99:  # As one that validates.
                profiler.pause()
                synchronize()
                time.sleep(0.3)
            if profiler.summaries:
                end = min(end, time.monotonic() + 4)
            if time.monotonic() > end:
                break
    readings = read_live_file(*Path().glob("stepsight-out/live-*.csv"))
    print(f"measured {step_s * 1e3:.3f} ms, MFU {flops / step_s / 1e13:.2f}%; synchronized in steps {waits}")
    print(*(f"{each.first_step}-{each.last_step}: {each.steps}" for each in readings), sep="\n")
    timed = [each.steps for each in readings if (each.steps.timed_steps or 0) >= 10]
    assert len(timed) >= 4 and not any(each.gpus for each in readings)
    for each in timed:
        expected = (step_s * 1e3, ROWS / step_s, ROWS * TOKENS / step_s)
        assert (each.step_ms, each.samples_per_s, each.tokens_per_s) == pytest.approx(expected, rel=0.07)
    assert (timed[0].mfu_pct, timed[-1].mfu_pct) == (None, pytest.approx(flops / step_s / 1e13, rel=0.07))
    assert timed[-1].memory_peak_gb == pytest.approx(torch.cuda.max_memory_allocated() / 1e9, rel=0.001)
    assert set(waits) <= {149, 150, 151, 152, 153}  # The window opens before the loop sees step 150.
