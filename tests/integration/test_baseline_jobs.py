"""Real loops that stall in the unprofiled steps before their window."""

import time

import lightning.pytorch as pl
import pytest
from jobs.tiny import loader, model_class, trainer
from support import windows

import stepsight
from stepsight.lightning import StepsightCallback

STEP_S, STALL_S = 0.01, 1.0


def plain_loop(work):
    with stepsight.Profiler(trackers=[], skip=20, count=5) as profiler:
        for step in profiler.steps(range(27)):
            work(step)


def lightning(work):
    class Working(model_class(pl)):
        def training_step(self, batch, index):
            work(index)
            return super().training_step(batch, index)

    trainer(pl, StepsightCallback(skip=20, count=5)).fit(Working(), loader(27))


@pytest.mark.parametrize("train", [plain_loop, lightning])
@pytest.mark.parametrize(("stalling", "counted"), [({15}, False), ({5, 15}, True)], ids=["once", "every tenth step"])
def test_a_stall_that_the_window_misses_counts_only_if_it_recurs(train, stalling, counted):
    train(lambda step: time.sleep(STALL_S if step in stalling else STEP_S))
    (summary,) = windows()
    assert (summary["unprofiled"]["step_ms"] > 100) == counted
    assert any("leaves out a stall" in note for note in summary["notes"]) != counted
