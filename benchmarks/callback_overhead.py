"""What stepsight costs on the CPU outside a window: the Lightning callback over an empty one, and the import.

    python benchmarks/callback_overhead.py [ROUNDS]

Two Trainers take turns step by step on one core, so that a machine whose speed drifts treats them alike. Each round
has new Trainers, and gives the median difference between their steps.
"""

from __future__ import annotations

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import torch

from stepsight.analysis.noise import critical_t
from stepsight.lightning import StepsightCallback

STEPS, WARM_UP = 500, 50
IMPORT = "import time; began = time.perf_counter(); import stepsight; print(time.perf_counter() - began)"


class Model(pl.LightningModule):
    def __init__(self, own_turn: threading.Semaphore, other_turn: threading.Semaphore) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.turns, self.began = (own_turn, other_turn), 0.0
        self.times: list[float] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.times.append(time.thread_time() - self.began)
        self.turns[1].release()
        self.turns[0].acquire()
        self.began = time.thread_time()
        return (self.weight * batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def step_times(model: Model, callback: pl.Callback, folder: str) -> list[float]:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], default_root_dir=folder, **quiet)
    model.turns[0].acquire()
    try:
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(STEPS, 4)))
    finally:
        model.turns[1].release(STEPS)
    return model.times[WARM_UP:]


def one_round(folder: str) -> tuple[float, float]:
    """Microseconds: a step with an empty callback, and what stepsight's adds."""
    steps, added = [], []
    for order in (1, -1):  # The one that goes first is at a disadvantage.
        turns = threading.Semaphore(1), threading.Semaphore(0)
        models, callbacks = (Model(*turns), Model(*turns[::-1])), (pl.Callback(), StepsightCallback(skip=10 * STEPS))
        with ThreadPoolExecutor(2) as pool:
            empty, own = list(pool.map(step_times, models, callbacks[::order], (folder, folder)))[::order]
        steps += empty
        added.append(statistics.median(b - a for a, b in zip(empty, own, strict=True)))
    return statistics.median(steps) * 1e6, statistics.mean(added) * 1e6


def import_ms(folder: str) -> float:
    """With bytecode cached, as it is after an install."""
    env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env)) for _ in range(22)]
    return statistics.median(times[1:]) * 1e3


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 20
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        empty, added = zip(*(one_round(folder) for _ in range(rounds)), strict=True)
        error = critical_t(rounds - 1, 0.05) * statistics.stdev(added) / rounds**0.5
        print(f"a step with an empty callback: {statistics.median(empty):.0f} µs")
        print(f"added: {statistics.mean(added):.1f} ± {error:.1f} µs (95%)")
        print(f"import stepsight: {import_ms(folder):.1f} ms")


if __name__ == "__main__":
    main()
