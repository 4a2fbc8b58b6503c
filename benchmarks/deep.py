"""Time `stepsight run --deep` on the Lightning example, and compare ncu's tensor time with what nsys sampled.

    python benchmarks/deep.py [FLAG...]

It needs a GPU, nsys and ncu. The flags go to `stepsight run`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepsight

EXAMPLE = Path(__file__).absolute().parent.parent / "examples" / "train_lightning.py"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stepsight", "run", "--deep", *sys.argv[1:], "--", sys.executable, EXAMPLE]
        began = time.monotonic()
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | {"WANDB_MODE": "offline"}, stderr=subprocess.PIPE, text=True
        ) as job:
            for line in job.stderr:
                print(f"{time.monotonic() - began:5.1f} {line}", end="", file=sys.stderr)
        seconds = time.monotonic() - began
        (window,) = Path(folder, "stepsight-out").iterdir()
        summary = stepsight.summarize(window)
        megabytes = sum(file.stat().st_size for file in window.iterdir()) / 1e6
        runs = len(list(Path(folder).glob("wandb/offline-run-*")))
    sampled = summary.per_step(summary.tensor.active_pct / 100 * summary.window_ms)
    counted = summary.per_step(summary.ncu.tensor_ms)
    print(f"{summary.gpu.devices[0]}: {seconds:.0f} s, {megabytes:.1f} MB, {runs} W&B run, status {job.returncode}")
    print(f"{summary.ncu.launch_count} launches cover {summary.ncu.coverage_pct:.1f}% of kernel time")
    print(f"tensor time per step: ncu {counted:.2f} ms, nsys {sampled:.2f} ms, {counted / sampled - 1:+.1%}")


if __name__ == "__main__":
    main()
