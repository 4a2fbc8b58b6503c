"""Record the windows of the tutorial and the README: python -m benchmarks.tutorial FOLDER [VARIANT ...].

Each variant of examples/train_gpt2.py has a process. They start and compile side by side, then take the GPU in turn.
A turn lasts until the process has ended, so that its summary and its exit don't slow the next one's steps.
FOLDER gets windows.tar.gz, with a folder for each variant, and figures.txt, which is also printed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import tempfile
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

import stepsight
from examples import train_gpt2

VARIANTS = {
    "fp32": (),
    "bf16": ("fp32-matmul",),
    "compiled": ("fp32-matmul", "unfused-ops"),
    "compiled-sdpa": ("fp32-matmul", "unfused-ops", "unfused-attention"),
    "compiled-sdpa-fused": ("fp32-matmul", "unfused-ops", "unfused-attention", "unfused-optimizer"),
    "all": train_gpt2.FIXES,
    "only-sdpa": ("fp32-matmul", "unfused-attention"),
    "only-padded": ("fp32-matmul", "misaligned-matmul"),
    "only-fused": ("fp32-matmul", "unfused-optimizer"),
}
WARM_UP_LIMIT_S = 180


class TakeTurn(pl.Callback):
    """Holds a job before one of its steps, until all the jobs are warm and its turn has come."""

    def __init__(self, step: int, all_warm: Barrier, turn: Event) -> None:
        self.step, self.all_warm, self.turn = step, all_warm, turn

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == self.step:
            torch.cuda.empty_cache()
            self.all_warm.wait(WARM_UP_LIMIT_S)
            self.turn.wait()


def record(folder: Path, all_warm: Barrier, turn: Event) -> None:
    fixes = VARIANTS[folder.name]
    folder.mkdir()
    os.chdir(folder)
    train_gpt2.train(fixes, TakeTurn(2 if "unfused-ops" in fixes else 0, all_warm, turn))


def figures(folder: Path) -> str:
    summary = stepsight.summarize(folder / "stepsight-out")
    step_ms = summary.unprofiled.step_ms if summary.unprofiled else None
    gains_ms = {each.id: round(each.lost_ms / summary.steps.count, 2) for each in summary.findings}
    return f"{folder.name}: {step_ms} ms a step, attainable {summary.attainable_step_ms}, predicted gains {gains_ms}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    args = parser.parse_args()

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    spawn = multiprocessing.get_context("spawn")
    all_warm, turns = spawn.Barrier(len(args.variants)), [spawn.Event() for _ in args.variants]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in args.variants]
        jobs = [
            spawn.Process(target=record, args=(folder, all_warm, turn))
            for folder, turn in zip(folders, turns, strict=True)
        ]
        for job in jobs:
            job.start()
        for job, turn in zip(jobs, turns, strict=True):
            turn.set()
            job.join()
        shutil.make_archive(str(args.folder / "windows"), "gztar", scratch)
        lines = "".join(map(figures, folders))
    (args.folder / "figures.txt").write_text(lines)
    print(lines, end="")


if __name__ == "__main__":
    main()
