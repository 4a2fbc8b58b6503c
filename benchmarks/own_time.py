"""The CPU time that the callback and stepsight's threads take in a step of a real job, outside a window.

    python benchmarks/own_time.py

A launch-bound job's step time is too noisy to show half a percent, so this times the code itself: Lightning's calls of
every callback's hooks, stepsight's patches, and the threads that follow the whole run. It is meant for a GPU.
The figure is an upper bound, since the patches also spare Lightning some work outside those hooks.
"""

from __future__ import annotations

import functools
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer import call
from overhead import interval
from overhead_job import MODELS, ON_THE_CPU

from stepsight.frontends.lightning.steps import _ProfilerPatch, _Shortcut
from stepsight.lightning import StepsightCallback

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from train_lightning import Denoiser

ROUNDS, WARM_UP, STEPS = 5, 10, 100


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._running = 0.0, False

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return function(*args, **kwargs)
            self._running, began = True, time.perf_counter()
            result = function(*args, **kwargs)
            self._running, self.seconds = False, self.seconds + time.perf_counter() - began
            return result

        return timed


def live_seconds() -> float:
    threads = [each.ident for each in threading.enumerate() if each.name.startswith("stepsight") and each.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads)


def fit(watch: Stopwatch, *callbacks: pl.Callback) -> list[float]:
    """Microseconds a step: in all, in hooks and patches, and on stepsight's threads."""
    gpu, readings = torch.cuda.is_available(), []
    model = MODELS["launch-bound"] if gpu else ON_THE_CPU

    class Timed(Denoiser):
        def on_train_batch_end(self, outputs: object, batch: object, index: int) -> None:
            if index in (WARM_UP, WARM_UP + STEPS):
                readings.append((time.perf_counter(), watch.seconds, live_seconds()))

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    batches = [torch.randn(model.batch, model.length, model.width, pin_memory=gpu)] * (WARM_UP + STEPS + 1)
    with TemporaryDirectory() as folder:
        options = {"precision": "bf16-mixed" if gpu else "32-true", "default_root_dir": folder, **quiet}
        trainer = pl.Trainer(devices=1, max_epochs=1, callbacks=list(callbacks), **options)
        trainer.fit(Timed(model.width, model.layers), torch.utils.data.DataLoader(batches, batch_size=None))
    return [(end - start) / STEPS * 1e6 for start, end in zip(*readings, strict=True)]


def main() -> None:
    watch = Stopwatch()
    call._call_callback_hooks = watch.timing(call._call_callback_hooks)
    for patch in (_ProfilerPatch, _Shortcut):
        patch.__call__ = watch.timing(patch.__call__)
    rounds = [(fit(watch), fit(watch, pl.Callback()), fit(watch, StepsightCallback(None))) for _ in range(ROUNDS)]
    print(f"a step with no callback: {statistics.mean(bare[0] for bare, _, _ in rounds) / 1e3:.2f} ms; 95% intervals")
    print("  an empty callback:", interval([empty[1] - bare[1] for bare, empty, _ in rounds], " µs"))
    print("  stepsight's callback:", interval([own[1] - bare[1] for bare, _, own in rounds], " µs"))
    print("  its threads:", interval([own[2] for _, _, own in rounds], " µs"))
    print("  both:", interval([100 * (own[1] - bare[1] + own[2]) / bare[0] for bare, _, own in rounds], "%"))


if __name__ == "__main__":
    main()
