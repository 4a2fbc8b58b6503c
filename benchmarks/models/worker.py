"""A process that warms some variants of one model up, and times them when its turn on the GPU comes."""

from __future__ import annotations

import gc
import os
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.models.catalog import AS_WRITTEN, MODELS
from benchmarks.models.choices import Choices

WARM_UP_TRIES = 3
RETRY_AFTER_S = 4


def work(parent: Connection, model: str, variants: dict[str, Choices], folder: Path) -> None:
    """Each of the two stages waits for a word from the parent. The process holds no tensors in between.

    It answers the first with the device's name, and the second with each variant's result.
    """
    with (folder / f"{next(iter(variants))}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    import torch  # Here, since the parent imports this module too.

    from benchmarks.models.run import DEVICE, RECORDED_RUN_STEPS, Run, free_gpu_memory, load_job

    def report(variant: str, run: Run) -> None:
        parent.send((variant, {"rounds_ms": run.rounds_ms()}))

    job = load_job(MODELS[model].job)
    parent.recv()
    for choices in variants.values():
        for _ in range(WARM_UP_TRIES):
            try:
                Run(steps=3).execute(job, choices)
                break
            except Exception:  # Memory can run out beside the other warm-ups. What was compiled is kept.
                traceback.print_exc()
            free_gpu_memory()
            time.sleep(RETRY_AFTER_S)
        free_gpu_memory()
    gc.freeze()  # Or a full collection, which takes many steps' time, could fall into a round.
    parent.send(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU")

    parent.recv()
    for variant, choices in variants.items():
        # Reporting from the last step passes the turn on while the window is still being analysed.
        run = Run(after_last_step=partial(report, variant))
        if variant == AS_WRITTEN:
            run.steps, run.out_dir = RECORDED_RUN_STEPS, folder
        try:
            run.execute(job, choices)
        except Exception as error:
            traceback.print_exc()
            parent.send((variant, {"error": f"{type(error).__name__}: {error}".splitlines()[0]}))
        free_gpu_memory()
    parent.recv()  # Ending a CUDA context could disturb another process's turn.
