"""The live step figures where the CPU runs ahead of a GPU, which is a stand-in. tests/gpu has a real one."""

import types

import pytest
from made_up_model import small_model

from stepsight.capture import device, gpu_clock
from stepsight.live import meter as meter_module
from stepsight.live.figures import step_figures
from stepsight.live.meter import Lap, StepMeter
from stepsight.live.reading import Reading, StepFigures, merge
from stepsight.system.messages import Warner


class Machine:
    """`torch.cuda` on a clock of the test's own. It has no way to synchronize."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.capturing = False

    def launch(self, cpu_s, gpu_s):
        self.busy_until = max(self.now, self.busy_until) + gpu_s
        self.now += cpu_s

    def wait(self, more_s=0.0):
        self.now = max(self.now, self.busy_until) + more_s

    def Event(self, enable_timing):
        assert not self.capturing
        at = max(self.now, self.busy_until)

        def elapsed_time(end):
            assert end.at <= self.now
            return (end.at - at) * 1e3

        def query():
            assert not self.capturing
            return at <= self.now

        return types.SimpleNamespace(at=at, record=lambda stream: None, query=query, elapsed_time=elapsed_time)

    def current_stream(self, gpu):
        return None

    def is_current_stream_capturing(self):
        return self.capturing


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    monkeypatch.setattr(device, "cuda", lambda: made)
    monkeypatch.setattr(device, "in_use", lambda: [0])
    monkeypatch.setattr(meter_module, "perf_counter", lambda: made.now)
    monkeypatch.setattr(gpu_clock, "time", None)
    return made


@pytest.fixture
def meter(machine):
    made = StepMeter(None, Warner())
    made.start()
    yield made
    made.stop()


@pytest.mark.parametrize("pause", ["none", "between", "inside", "found late", "capture"])
def test_every_reading_has_the_gpus_pace_however_far_ahead_the_cpu_is(machine, meter, pause):
    readings = []
    for step in range(1, 601):
        meter.begin_step()
        machine.launch(cpu_s=0.004, gpu_s=0.1)
        if step % 70 == 0 and pause == "inside":
            meter.pause("checkpoint")
            machine.wait(30)
            meter.resume("checkpoint")
        machine.capturing = pause == "capture" and step % 50 == 0
        meter.end_step()
        machine.capturing = False
        if step % 70 == 0 and pause == "between":
            meter.pause("validation")
            machine.wait(30)
        if step % 70 == 0 and pause == "found late":
            meter.begin_step()
            machine.wait(30)
            meter.pause("validation")
            meter.drop_step()
        if step % 130 == 0:
            machine.wait()
        readings.append(step_figures(meter.take(), None, None))
    timed = [each for each in readings if each != StepFigures()]
    assert sum(each.timed_steps for each in timed) > 200
    assert [each.step_ms for each in timed] == pytest.approx([100] * len(timed))


@pytest.mark.parametrize(("samples", "tokens", "size"), [(1, 1, 1), (2, 2, 2), (1, 0.5, 0.5), (3, 0, 3), (0, 0, 1)])
def test_mfu_is_the_windows_at_its_pace_and_follows_the_size_of_a_step(samples, tokens, size):
    window = small_model()
    window.gpu.devices, compute, counts = ["NVIDIA H100"], window.compute, window.throughput
    compute.flops, compute.recomputed_flops = 5e12 * window.steps.count, 1e12 * window.steps.count
    compute.peak_tflops, counts.samples_per_step, counts.tokens_per_step = 1000, 16, 8192
    lap = Lap(steps=10, seconds=0.2, samples=160 * samples, tokens=81920 * tokens)
    figures = step_figures([lap], window, None)
    assert (figures.mfu_pct, figures.tokens_per_s) == pytest.approx((20 * size, 409_600 * size))
    compute.mfu_pct = None
    assert step_figures([lap], window, None).mfu_pct is None


def test_merged_readings_weigh_by_the_time_in_steps():
    parts = [
        StepFigures(step_ms=10, samples_per_s=800, data_wait_pct=50, memory_peak_gb=2, timed_steps=100),
        StepFigures(memory_peak_gb=5),
        StepFigures(step_ms=100, samples_per_s=80, mfu_pct=30, data_wait_pct=10, memory_peak_gb=3, timed_steps=40),
    ]
    merged = merge([Reading({}, 5, 0, 1, 1, 0, part) for part in parts])
    assert merged.steps == pytest.approx(StepFigures(5000 / 140, 140 * 8 / 5, None, 30, 18, 5, 140))
