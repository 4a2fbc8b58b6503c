"""Jobs whose windows would cost too much, on a GPU: `large_windows.py CASE` prints what the window cost, as JSON."""

import itertools
import json
import statistics
import sys
import threading
import time

import psutil
import torch

import stepsight

PROCESS = psutil.Process()


class Memory:
    """The process's growth in MB, from now on."""

    def __init__(self):
        self.before = self.peak = PROCESS.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while True:
            self.peak = max(self.peak, PROCESS.memory_info().rss)
            time.sleep(0.01)

    def figures(self):
        return {"peak_mb": (self.peak - self.before) >> 20, "kept_mb": (PROCESS.memory_info().rss - self.before) >> 20}


def train(step):
    """The stall is all the time that the steps took over their usual."""
    step()
    memory, ends = Memory(), []
    with stepsight.Profiler(skip=4, count=5) as profiler:
        for _ in profiler.steps(range(12)):
            step()
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
    times = [end - start for start, end in itertools.pairwise(ends)]
    usual = statistics.median(times[:3])
    return {**memory.figures(), "step_s": usual, "stall_s": max(times) - usual, "lost_s": sum(times) - usual * 11}


def operators(count):
    x = torch.ones(4, device="cuda")

    def step():
        for _ in range(count):
            x + 1

    return train(step)


def graphs():
    x = torch.ones(4, device="cuda")
    x.add_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(1000):
            x.add_(1)
    return train(lambda: [graph.replay() for _ in range(60)])


def vmap(fills):
    """Each step's tensors add up to several times what is free, if the job `fills` 90% of the GPU."""
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(int(free - total * 0.1) if fills else 0, dtype=torch.uint8, device="cuda")
    x = torch.ones(256, 2**20 if fills else 4, device="cuda")
    return train(lambda: [torch.vmap(lambda row: row.sin().sum())(x) for _ in range(30)]) | {"ballast": len(ballast)}


def generate():
    """128 tokens from a Llama of 1B parameters."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()
    prompt = torch.ones(1, 16, dtype=torch.long, device="cuda")

    @stepsight.profiled(skip=2, count=20)
    def reply():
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
print(json.dumps(CASES[sys.argv[1]]()))
