"""A GPU job with a misaligned product and a line that waits, compiled or not. It prints how often it compiled."""

import sys

import torch

import stepsight

a, b = (torch.ones(4096, size, dtype=torch.bfloat16, device="cuda") for size in (4096, 4095))
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)).cuda()
batch = torch.ones(64, 256, device="cuda")
if "compiled" in sys.argv:
    model = torch.compile(model, mode="reduce-overhead")
    torch._dynamo.config.error_on_recompile = True

with stepsight.Profiler(skip=10, count=3) as profiler:
    for _ in profiler.steps(range(16)):
        for _ in range(6):
            (a @ b)[0, 0].item()  # It waits here.
        model.zero_grad()
        model(batch).sum().backward()
if "compiled" in sys.argv:
    counters = torch._dynamo.utils.counters
    print(counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"])
