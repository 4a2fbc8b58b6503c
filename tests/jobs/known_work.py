"""GPU loops whose work is known: each step copies 8 MiB from pinned memory and launches four kernels."""

import sys

import torch

import stepsight

weights = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
x, y = torch.empty_like(weights), torch.empty_like(weights)
host = torch.ones(4 * 2**20, dtype=torch.bfloat16).pin_memory()


def compute():
    torch.mm(weights, weights, out=x)
    for _ in range(3):
        torch.add(x, x, out=y)


def step(profiler, work=compute):
    with profiler.step():
        y.view(-1)[: len(host)].copy_(host, non_blocking=True)
        with stepsight.annotate("compute"):
            work()


def eager(profiler):
    for _ in range(30):
        step(profiler)


def paused(profiler):
    for index in range(30):
        step(profiler)
        if index == 21:
            profiler.pause()
            for _ in range(500):
                compute()


def graphed(profiler):
    """The graph is captured inside the window's range of steps, and the captured call is no step."""
    graph = torch.cuda.CUDAGraph()
    for index in range(30):
        if index == 20:
            with torch.cuda.graph(graph), profiler.step():
                compute()
        step(profiler, compute if index < 20 else graph.replay)


for name in sys.argv[1:]:
    with stepsight.Profiler(skip=20, count=4, out_dir=name) as profiler:
        globals()[name](profiler)
