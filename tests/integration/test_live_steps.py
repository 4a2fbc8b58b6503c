"""The live step figures from each front end, on a clock that only the job moves."""

import threading
import time
import types
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from exporter import OURS
from jobs import tiny
from support import wait_for

import stepsight
from stepsight.capture import gpu_clock
from stepsight.lightning import StepsightCallback
from stepsight.live import meter, sources, spans
from stepsight.live.history import read_live_file
from stepsight.live.reading import StepFigures, merge


class Collector:
    def __init__(self, on_window=lambda: None):
        self.readings, self._on_window = [], on_window

    def log(self, summary, files):
        self._on_window()

    def log_live(self, reading):
        self.readings.append(reading)

    @property
    def figures(self):
        return merge(self.readings).steps


@pytest.fixture
def spend(monkeypatch):
    """Moves the clock. Even the shortest run has a reading."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(meter, "perf_counter", clock.perf_counter)
    monkeypatch.setattr(gpu_clock, "time", clock)
    monkeypatch.setattr(spans, "SHORTEST_S", 0)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def test_batches_that_vary_are_all_counted_and_pauses_left_out(spend):
    def batches():
        for rows, columns in [(2, 10), (14, 30)] * 5:
            spend(0.01)
            yield {"input_ids": torch.zeros(rows, columns, dtype=torch.long), "text": ["a"] * rows}
        spend(3)  # As a loader's workers shut down.

    with stepsight.Profiler(skip=None, trackers=[collector := Collector()]) as profiler:
        with profiler.step():
            spend(60)
        for _ in range(3):
            for _ in profiler.steps(batches()):
                spend(0.03)
            spend(9)
    expected = StepFigures(step_ms=40, samples_per_s=200, tokens_per_s=5500, data_wait_pct=25, timed_steps=30)
    assert collector.figures == pytest.approx(expected)
    assert [(each.gpus, each.steps) for each in read_live_file(*Path().glob("*/live-*"))] == [
        ({}, pytest.approx(each.steps)) for each in collector.readings
    ]


@pytest.mark.parametrize("shows_batches", [True, False])
def test_a_window_is_no_slowdown_and_tells_which_tensor_holds_the_tokens(spend, shows_batches):
    model, collector = torch.nn.Sequential(torch.nn.Embedding(5, 4)), Collector(on_window=lambda: spend(7))

    def train(step, ids):
        model(ids).sum().backward()
        spend(5 if step in (1, 2, 3) else 0.25)

    with stepsight.Profiler(skip=1, count=2, trackers=[collector], live_interval_s=3600) as profiler:
        batches = [torch.zeros(4, 8 if step < 4 else 16, dtype=torch.long) for step in range(10)]
        if shows_batches:
            for step, ids in enumerate(profiler.steps(batches)):
                train(step, ids)
        else:
            for step, ids in enumerate(batches):
                with profiler.step():
                    train(step, ids)
        while not profiler.summaries:
            time.sleep(0.05)
            with profiler.step():
                profiler._driver.count_batch(batches[-1] if shows_batches else None)
                spend(0.25)
        with profiler.step():
            profiler._driver.count_batch(batches[-1] if shows_batches else None)
            spend(0.25)
    assert collector.figures[:3] == pytest.approx((250, 16, 256 if shows_batches else 128))


def test_a_loop_leaves_out_what_it_annotates_and_a_checkpoint_that_it_does_not(spend):
    class SlowToSave:
        def __reduce__(self):
            wait_for(lambda: profiler._driver._meter._is_spoiled)
            spend(20)
            return int, ()

    with stepsight.Profiler(skip=None, trackers=[collector := Collector()]) as profiler:
        for step in range(20):
            with stepsight.annotate("data"):
                spend(0.01)
            with profiler.step():
                if step == 5:
                    with stepsight.annotate("validation"):
                        with stepsight.annotate("checkpoint"):
                            spend(10)
                        spend(10)
                spend(0.04)
            if step == 17:
                torch.save(SlowToSave(), "checkpoint.pt")
    total_ms = 18 * 40 + 16 * 10  # Steps 0 and 18 are left out, and with them the fetches that follow.
    expected = StepFigures(step_ms=total_ms / 18, data_wait_pct=100 * 160 / total_ms, timed_steps=18)
    assert collector.figures == pytest.approx(expected)


def test_lightning_leaves_out_validation_and_checkpoints(spend):
    class Model(tiny.model_class(pl)):
        def on_before_backward(self, loss):
            spend(0.05)

        def on_validation_batch_start(self, *args):
            spend(10)

        def on_save_checkpoint(self, checkpoint):
            spend(20)

    callback, loader = StepsightCallback(skip=None, trackers=[collector := Collector()]), tiny.loader(30)
    saves = pl.callbacks.ModelCheckpoint(every_n_train_steps=7)
    trainer = tiny.trainer(pl, callback, saves, enable_checkpointing=True, limit_val_batches=2, val_check_interval=9)
    trainer.fit(Model(), loader, tiny.loader(2))
    assert saves.best_model_path
    assert collector.figures[:2] == pytest.approx((50, loader.batch_size * 20))
    assert collector.figures.timed_steps == 29


def test_a_reading_in_which_no_step_ends_has_no_step_time(spend, live_source):
    with stepsight.Profiler(skip=None, trackers=[collector := Collector()]) as profiler:
        for step in profiler.steps(range(3)):
            spend(30)
            if step == 1:
                wait_for(lambda: list(Path().glob("*/live-*")))
    assert collector.readings[0].gpus and collector.readings[0].steps == StepFigures()
    assert "stepsight/live/step_ms" not in collector.readings[0].scalars()
    assert collector.figures == pytest.approx(StepFigures(step_ms=30_000, timed_steps=2))


@pytest.mark.parametrize("call", ["open", "take"])
def test_a_driver_call_that_hangs_costs_only_the_counters(spend, live_source, monkeypatch, call):
    over = threading.Event()
    source = types.SimpleNamespace(poll=lambda: None, take=lambda: over.wait() and {}, close=lambda: None)
    monkeypatch.setattr(sources.Sources, "open", lambda *args: source if call == "take" else over.wait() and None)
    try:
        with stepsight.Profiler(skip=None, batch_size=3, trackers=[collector := Collector()]) as profiler:
            while len(collector.readings) < 2:
                with profiler.step():
                    time.sleep(0.01)
                    spend(0.5)
    finally:
        over.set()
    assert {(OURS in each.gpus, *each.steps[:2]) for each in collector.readings} == {(False, 500, 6)}
