"""Loops that leave the GPU idle, each for a known reason. The arguments name them, and each gets its own folder."""

import random
import sys
import time

import torch
from torch.utils.data import DataLoader

import stepsight

STEPS = 27
device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)
matrix = torch.ones(size, size, dtype=torch.bfloat16, device=device)
numbers = random.Random(0).choices(range(10**9), k=500_000)


def compute():
    for _ in range(30):
        product = matrix @ matrix
    return product[0, 0]


def slow_python():
    return sum([number % 7 for _ in range(2) for number in numbers])  # planted: python


def hold_the_gil():
    ordered = sorted(numbers)  # planted: gil
    compute()
    return ordered


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(self.seconds(index))  # planted: missing
        return torch.ones(4)


def loader(seconds, workers):
    return DataLoader(Slow(seconds), num_workers=workers)


CASES = {  # The batches, and what a step does after it has waited for the GPU.
    "python": (range(STEPS), lambda step: slow_python()),
    "gil": (range(STEPS), lambda step: step == 22 and hold_the_gil()),
    "missing": (loader(lambda index: 0.02, 0), None),
    "too few": (loader(lambda index: 0.06, 2), None),
    "uneven": (loader(lambda index: 0.15 * (index in (13, 18)), 2), None),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        batches, after = CASES[name]
        with stepsight.Profiler(skip=20, count=5, out_dir=name, trackers=[]) as profiler:
            for step, _ in enumerate(profiler.steps(batches)):
                compute().item()
                if after:
                    after(step)
