"""What a window costs a job that is too large for its budget, as JSON.

    python benchmarks/budget.py CASE

    peak_mb, kept_mb  the process's growth, at its most and once the window is summarized
    stall_s           what the slowest step took over the usual, `step_s`
    lost_s            the same over all the steps

The `operators` cases run on the CPU too. The others need a GPU.
"""

from __future__ import annotations

import itertools
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch

import stepsight

PROCESS = psutil.Process()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Figures = dict[str, float]


class Memory:
    """The process's growth in MB, from now on."""

    def __init__(self) -> None:
        self.before = self.peak = PROCESS.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            self.peak = max(self.peak, PROCESS.memory_info().rss)
            time.sleep(0.01)

    def figures(self) -> Figures:
        return {"peak_mb": (self.peak - self.before) >> 20, "kept_mb": (PROCESS.memory_info().rss - self.before) >> 20}


def train(step: Callable[[], object]) -> Figures:
    step()
    memory, ends = Memory(), []
    with stepsight.Profiler(skip=4, count=5) as profiler:
        for _ in profiler.steps(range(12)):
            step()
            getattr(torch, DEVICE).synchronize()
            ends.append(time.perf_counter())
    times = [end - start for start, end in itertools.pairwise(ends)]
    usual = statistics.median(times[:3])
    return {**memory.figures(), "step_s": usual, "stall_s": max(times) - usual, "lost_s": sum(times) - usual * 11}


def operators(count: int) -> Figures:
    x = torch.ones(4, device=DEVICE)

    def step() -> None:
        for _ in range(count):
            x + 1

    return train(step)


def graphs() -> Figures:
    x = torch.ones(4, device="cuda")
    x.add_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(1000):
            x.add_(1)
    return train(lambda: [graph.replay() for _ in range(60)])


def vmap(*, fills: bool) -> Figures:
    """Each step's tensors add up to several times what is free, if the job `fills` 90% of the GPU."""
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(int(free - total * 0.1) if fills else 0, dtype=torch.uint8, device="cuda")
    x = torch.ones(256, 2**20 if fills else 4, device="cuda")
    return train(lambda: [torch.vmap(lambda row: row.sin().sum())(x) for _ in range(30)]) | {"ballast": len(ballast)}


def generate() -> Figures:
    """128 tokens from a Llama of 1B parameters."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()
    prompt = torch.ones(1, 16, dtype=torch.long, device="cuda")

    @stepsight.profiled(skip=2, count=20)
    def reply() -> object:
        return model.generate(prompt, min_new_tokens=128, max_new_tokens=128, do_sample=False).tolist()

    reply()
    reply()
    memory = Memory()
    for _ in range(8):
        reply()
    reply.close()
    return memory.figures()


CASES = {
    "operators-20000": lambda: operators(20_000),
    "operators-300000": lambda: operators(300_000),
    "graphs": graphs,
    "vmap-full": lambda: vmap(fills=True),
    "vmap-small": lambda: vmap(fills=False),
    "generate": generate,
}

if __name__ == "__main__":
    print(json.dumps(CASES[sys.argv[1]]()))
