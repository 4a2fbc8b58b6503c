"""`many_windows.py MODE COUNT` records that many windows on a GPU, and prints whether CUPTI stayed after each."""

import itertools
import json
import os
import sys
import threading
import time

import torch

import stepsight

mode, count = sys.argv[1], int(sys.argv[2])
environment, attached, graphs = dict(os.environ), [], []
x, y, host = torch.zeros(8, device="cuda"), torch.zeros(2**18, device="cuda"), torch.ones(2**18)


def use_graphs():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y.add_(1)
    graphs.append(graph)
    y.zero_()
    for each in graphs:
        each.replay()
    assert y[0].item() == len(graphs)


def copy(pause_s):
    with torch.cuda.stream(torch.cuda.Stream()):
        while len(attached) < count:
            for _ in range(50):
                y.copy_(host.pin_memory(), non_blocking=True)
            if pause_s:
                time.sleep(pause_s)


if mode in ("busy-thread", "thread-with-pauses"):
    threading.Thread(target=copy, args=[0.045 * (mode != "busy-thread")], name="copier").start()
if mode == "nccl":
    torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    torch.distributed.all_reduce(y)
loader = torch.utils.data.DataLoader(torch.ones(10**3, 2**16), num_workers=2, pin_memory=True, prefetch_factor=4)
batches = iter(loader) if mode == "pinning-loader" else itertools.count()
for window in range(count):
    with stepsight.Profiler(skip=4, count=2, trackers=[], live_interval_s=None) as profiler:
        for step, _ in enumerate(profiler.steps(itertools.islice(batches, 6))):
            for _ in range(3):
                x.add_(1)
            if (mode, step) == ("graphs-between", 0) or (mode, window, step) == ("graph-in-first", 0, 5):
                use_graphs()
    attached.append(stepsight.capture.torch.cupti.Cupti.attached)
assert x.tolist() == [18 * count] * 8
assert os.environ.get("TEARDOWN_CUPTI") == environment.get("TEARDOWN_CUPTI")
print(json.dumps(attached))
