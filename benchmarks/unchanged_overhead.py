"""What `stepsight run` costs an unchanged plain loop outside a window, with live readings and the run's file on.

    stepsight run --tool torch -- python benchmarks/unchanged_overhead.py launch-bound|gpu-bound [SECONDS]

A machine's speed drifts by more than is measured here. So one process takes short turns with and without stepsight's
hooks, on the GPU's clock. stepsight's threads run in both kinds of turn, so their CPU time is given beside that.
The loop waits only for the part of it that holds the GIL. With no GPU it trains a tiny model, as a rehearsal.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from overhead_job import MODELS, ON_THE_CPU, on_one_core
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from stepsight.analysis.noise import critical_t

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TURN = 2  # Steps. The first only warms the caches.
WARM_UP_S = 8  # The window, and its analysis, are over by then.


@contextmanager
def without_hooks() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name in ((torch.autograd, "backward"), (_BaseDataLoaderIter, "__next__")):
            stack.enter_context(patch.object(owner, name, inspect.unwrap(getattr(owner, name))))
        for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
            stack.enter_context(patch.dict(hooks, clear=True))
        stack.callback(gc.callbacks.extend, list(gc.callbacks))
        gc.callbacks.clear()
        yield


def make_step(name: str) -> Callable[[], None]:
    size = MODELS[name] if GPU else ON_THE_CPU
    layer = torch.nn.TransformerEncoderLayer(size.width, size.width // 64, 4 * size.width, 0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=GPU)
    batches = iter(DataLoader([torch.randn(size.batch, size.length, size.width, device=DEVICE)] * 10**6, None))

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            loss = model(next(batches)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def now() -> Any:
    if not GPU:
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def turn_ms(step: Callable[[], None], *, hooked: bool) -> float:
    with nullcontext() if hooked else without_hooks():
        step()
        began = now()
        for _ in range(TURN - 1):
            step()
        ended = now()
    if GPU:
        ended.synchronize()
    return (began.elapsed_time(ended) if GPU else (ended - began) * 1e3) / (TURN - 1)


def own_threads_s() -> float:
    threads = [each for each in threading.enumerate() if each.name.startswith("stepsight") and each.ident]
    if not threads:
        sys.exit("stepsight is not running. Start this script with `stepsight run --tool torch`.")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def main(name: str, seconds: str = "30") -> None:
    step, began = make_step(name), time.monotonic()
    while time.monotonic() - began < WARM_UP_S:
        turn_ms(step, hooked=True)
    threads_s, began, rounds = own_threads_s(), time.monotonic(), []
    orders = itertools.cycle([(True, False), (False, True)])
    with on_one_core():
        while time.monotonic() - began < float(seconds):
            rounds.append({hooked: turn_ms(step, hooked=hooked) for hooked in next(orders)})
    threads_pct = 100 * (own_threads_s() - threads_s) / (time.monotonic() - began)
    added = [100 * (each[True] / each[False] - 1) for each in rounds]
    medians = [statistics.median(added[start::10]) for start in range(10)]
    error = critical_t(9, 0.05) * statistics.stdev(medians) / 10**0.5
    print(f"{name}: {statistics.median(each[False] for each in rounds):.2f} ms a step, {len(rounds)} rounds")
    print(f"  hooks {statistics.mean(medians):+.3f} ± {error:.3f}% (95%), threads {threads_pct:.3f}% of a core")


if __name__ == "__main__":
    main(*sys.argv[1:])
