"""A loop with one planted pause after another, each also with its fix. It uses a GPU where there is one.

Each case's window goes into a folder with the case's name. The arguments choose the cases.
"""

import gc
import itertools
import sys

import torch

import stepsight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, DTYPE = (8192, torch.bfloat16) if DEVICE == "cuda" else (64, torch.float32)
weight = torch.randn(SIZE, SIZE, device=DEVICE, dtype=DTYPE)


def work():
    for _ in range(10):
        product = weight @ weight
    return product[0, 0].item()


def collecting(fixed):
    def step():
        work()
        if not fixed:
            gc.collect()  # planted: collecting

    return step


def littering(fixed):
    """Makes so many objects that Python collects by itself. The fix is the one that stepsight gives."""

    def step():
        work()
        return [[n] for n in range(150_000)]  # planted: littering

    if fixed:
        gc.collect()
        gc.freeze()
        gc.set_threshold(50_000)
    return step


def emptying(fixed):
    def step():
        blocks = [torch.ones(2**26, device=DEVICE) for _ in range(16)]
        work()
        del blocks
        if not fixed:
            torch.cuda.empty_cache()  # planted: emptying

    return step


def recompiling(fixed, limit=100):
    def scale(x):  # planted: recompiling
        return x.sin() * 2

    torch.compiler.reset()
    compiled, sizes = torch.compile(scale, backend="eager", dynamic=fixed), itertools.count(2)
    torch._dynamo.config.recompile_limit = limit
    return lambda: (work(), compiled(torch.ones(next(sizes), device=DEVICE)))


def giving_up(fixed):
    def choose(x, key):  # planted: giving_up
        x = x + (1 if key == "hunter2" else 2)
        print(end="")
        return x * 2

    torch.compiler.reset()
    compiled, keys = torch.compile(choose, backend="eager"), (f"hunter2-{n}" for n in itertools.count())
    torch._dynamo.config.recompile_limit = 2
    return lambda: compiled(weight[0], next(keys))


def healthy(fixed):
    return lambda: [weight @ weight for _ in range(40)]


for case in sys.argv[1:]:
    name, _, fixed = case.partition("-")
    thresholds = gc.get_threshold()
    step = globals()[name](bool(fixed))
    with stepsight.Profiler(skip=8, count=3, out_dir=case, trackers=[]) as profiler:
        for _ in profiler.steps(range(13)):
            step()
    gc.unfreeze()
    gc.set_threshold(*thresholds)
