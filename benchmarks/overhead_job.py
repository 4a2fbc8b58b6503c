"""A job of overhead.py: `overhead_job.py MODEL TOOL TURNS` trains when told to, and answers with step times."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple


class Model(NamedTuple):
    width: int
    layers: int
    batch: int
    length: int
    turns: int  # In each stage.
    tail: int  # Steps in about half a second.


MODELS = {"launch-bound": Model(256, 4, 8, 64, 64, 30), "gpu-bound": Model(1024, 4, 64, 512, 8, 13)}
ON_THE_CPU = Model(64, 1, 2, 8, 5, 20)
NEVER_BARE = ("nsys", "plain-nsys")
WARM_UP, LEAD, COUNT = 8, 10, 5
TURN = 2  # Steps. The first only warms the caches.


@contextmanager
def on_one_core() -> Iterator[None]:
    """The two threads that launch kernels never run at once, and cores differ by more than is measured here."""
    cores, threads = os.sched_getaffinity(0), [os.getpid()]
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            threads += [int(name.parent.name)] * name.read_text().startswith("pt_autograd")
    for thread in threads:
        os.sched_setaffinity(thread, {max(cores)})
    yield
    for thread in threads:
        os.sched_setaffinity(thread, cores)


class Turns:
    """A loader that hands out batches only in the job's turns."""

    def __init__(self, model: Model, turns: int, tool: str) -> None:
        import torch

        self._torch, self._model, self._turns, self._tool = torch, model, turns, tool
        self._gpu = torch.cuda.is_available()
        self._batch = torch.randn(model.batch, model.length, model.width, pin_memory=self._gpu)
        self._line = Client("turns")
        self.bare = True
        self.skip = WARM_UP + turns * TURN + LEAD

    def __len__(self) -> int:
        """Without a length, Lightning would fetch a batch ahead."""
        return 10**6

    def __iter__(self) -> Iterator[Any]:
        yield from self._stage()
        if not self.bare:
            self._line.recv()
            self._line.send((yield from self._timed(LEAD + COUNT + self._model.tail, self._window_by_hand)))
            yield from self._stage()
            with suppress(EOFError):  # Another job's turn must not overlap this one's exit.
                self._line.recv()

    def _stage(self) -> Iterator[Any]:
        self._line.recv()
        self._line.send((yield from self._timed(WARM_UP)))
        for _ in range(self._turns):
            self._line.recv()
            with on_one_core():
                times = yield from self._timed(TURN)
            self._line.send(times[1:])

    def _window_by_hand(self, step: int) -> None:
        if self._tool == "plain-torch" and step == LEAD:
            self._profile = self._torch.profiler.profile(record_shapes=True)
            self._profile.start()
        if self._tool == "plain-cuda" and step == LEAD:
            self._profile = self._torch.profiler.profile(activities=[self._torch.profiler.ProfilerActivity.CUDA])
            self._profile.start()
        if self._tool in ("plain-torch", "plain-cuda") and step == LEAD + COUNT:
            self._profile.stop()
            del self._profile
        if self._tool == "plain-nsys" and self._gpu and step in (LEAD, LEAD + COUNT):
            (self._torch.cuda.profiler.start if step == LEAD else self._torch.cuda.profiler.stop)()

    def _timed(self, steps: int, before_step: Callable[[int], None] = lambda step: None) -> Any:
        """Times are on the GPU's clock, which needs no synchronization between steps."""
        marks = []
        for step in range(steps):
            before_step(step)
            marks.append(self._mark())
            yield self._batch
        marks.append(self._mark())
        if not self._gpu:
            return [(end - start) * 1e3 for start, end in itertools.pairwise(marks)]
        marks[-1].synchronize()
        if self._torch.cuda.memory_reserved() > 2**30:  # The jobs don't all fit on the GPU at once.
            self._torch.cuda.empty_cache()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]

    def _mark(self) -> Any:
        if not self._gpu:
            return time.perf_counter()
        (event := self._torch.cuda.Event(enable_timing=True)).record()
        return event


def main(model_name: str, tool: str, turns: str) -> None:
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.plugins.environments import LightningEnvironment

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from train_lightning import Denoiser

    from stepsight.lightning import StepsightCallback

    gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    model = MODELS[model_name] if gpu else ON_THE_CPU
    module, loader = Denoiser(model.width, model.layers), Turns(model, int(turns), tool)

    def fit(**options: Any) -> None:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        precision = "bf16-mixed" if gpu else "32-true"
        plugins = [LightningEnvironment()]  # Or Lightning starts MPI where it is installed, which keeps CUPTI attached.
        pl.Trainer(devices=1, precision=precision, max_epochs=1, plugins=plugins, **quiet, **options).fit(
            module, loader
        )

    if tool not in NEVER_BARE:
        fit()
    loader.bare = False
    if tool in ("torch", "nsys"):
        fit(callbacks=[StepsightCallback(loader.skip, COUNT)])
        if gpu and not list(Path("stepsight-out").glob("*.csv")):
            sys.exit("Live counters were not read.")
    elif tool == "empty":
        fit(callbacks=[pl.Callback()])
    elif tool == "lightning":
        schedule = torch.profiler.schedule(wait=loader.skip - 1, warmup=1, active=COUNT, repeat=1)
        fit(profiler=pl.profilers.PyTorchProfiler(".", "profile", schedule=schedule))
    else:
        fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
