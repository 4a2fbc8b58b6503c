"""What stepsight costs on the CPU outside a window: the Lightning callback over an empty one, and the import.

    python benchmarks/callback_overhead.py [ROUNDS]

The two callbacks take turns in one process. Each round gives the difference of their median step times.
"""

from __future__ import annotations

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise

import lightning.pytorch as pl
import torch

from stepsight.analysis.noise import critical_t
from stepsight.lightning import StepsightCallback

STEPS, WARM_UP = 200, 40
IMPORT = "import time; began = time.perf_counter(); import stepsight; print(time.perf_counter() - began)"


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.times: list[float] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return (self.weight * batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def step_us(callback: pl.Callback, folder: str) -> float:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], default_root_dir=folder, **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(STEPS, 4)))
    return statistics.median(after - before for before, after in pairwise(model.times[WARM_UP:])) * 1e6


def import_ms(folder: str) -> float:
    """With bytecode cached, as it is after an install."""
    env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env)) for _ in range(22)]
    return statistics.median(times[1:]) * 1e3


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 200
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    empty, added = [], []
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds):
            # A window is scheduled but never reached, which is the costlier way to be outside one.
            arms = [("empty", pl.Callback()), ("stepsight", StepsightCallback(skip=10 * STEPS))]
            times = {name: step_us(callback, folder) for name, callback in arms[:: 1 if turn % 2 else -1]}
            empty.append(times["empty"])
            added.append(times["stepsight"] - times["empty"])
        error = critical_t(rounds - 1, 0.05) * statistics.stdev(added) / rounds**0.5
        print(f"a step with an empty callback: {statistics.median(empty):.0f} µs")
        print(f"added: {statistics.mean(added):.1f} ± {error:.1f} µs (95%), median {statistics.median(added):.1f} µs")
        print(f"import stepsight: {import_ms(folder):.1f} ms")


if __name__ == "__main__":
    main()
