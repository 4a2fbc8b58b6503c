"""Outside a window the callback follows steps alone. Windows must not notice."""

import inspect
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
from jobs import tiny
from support import phases_by_step, spans

from stepsight.frontends.auto.hooks import Hooks
from stepsight.frontends.lightning.steps import _ProfilerPatch, _Shortcut
from stepsight.lightning import StepsightCallback

PHASES = ["data", "to_device", "forward", "backward", "optimizer"]


class Watcher(pl.Callback):
    def __init__(self, at_end):
        self.at_end = at_end

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.at_end(trainer, batch_idx)


def fit(callback, at_end, batches=40, **options):
    trainer = tiny.trainer(pl, callback, **options)
    trainer.callbacks.append(Watcher(at_end))
    trainer.fit(tiny.model_class(pl)(), tiny.loader(batches))


@pytest.mark.parametrize("profiler", [None, "simple"])
def test_a_window_armed_among_quiet_steps_has_every_phase(profiler):
    callback = StepsightCallback(skip=None, count=2)
    fit(callback, lambda trainer, step: step == 30 and callback.arm(), profiler=profiler)
    assert spans() == [(31, 2)]
    assert {step: list(dict.fromkeys(names)) for step, names in phases_by_step().items()} == {31: PHASES, 32: PHASES}


def test_a_quiet_step_runs_few_of_stepsights_functions_before_and_after_a_window():
    callback, calls, counts = StepsightCallback(skip=40, count=2, live_interval_s=None), [], {}
    package = str(Path(sys.modules["stepsight"].__file__).parent)
    filters = [patch.__call__.__code__ for patch in (_Shortcut, _ProfilerPatch)]  # They pass on few of the actions.
    hooks_file = inspect.getfile(Hooks)  # Another test's `Profiler` leaves those hooks in torch.

    def count(frame, event, argument):
        file = frame.f_code.co_filename
        is_ours = file.startswith(package) and file != hooks_file
        if event == "call" and is_ours and frame.f_code not in filters:
            calls.append(frame.f_code.co_name)

    def at_end(trainer, step):
        counts[step] = len(calls)
        calls.clear()
        if step == 45:
            callback._driver.session.results.deliver(300)
        sys.setprofile(count if 5 <= step < 10 or 50 <= step < 55 else None)

    fit(callback, at_end, batches=60)
    assert spans() == [(40, 2)]
    assert all(0 < min(counts[step] for step in steps) <= 33 for steps in (range(6, 11), range(51, 56)))
