"""`unchanged_gpu.py LOOP [--profiler]` trains a transformer in a plain loop, with `Profiler` only if asked."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LENGTH, BATCH = (1024, 512, 128) if DEVICE == "cuda" else (64, 8, 2)
STEPS = 32


class Batches(Dataset):
    def __init__(self, delay_s=0):
        self.batch, self.delay_s = torch.randn(BATCH, LENGTH, WIDTH, pin_memory=DEVICE == "cuda"), delay_s

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return self.batch


def loss_of(model, batch, dtype):
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None, cache_enabled=False):
        return model(batch).float().square().mean()


def eager(model, batches, dtype):
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype is torch.float16)
    for batch in batches:
        scaler.scale(loss_of(model, batch.to(DEVICE, non_blocking=True), dtype)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def graphed(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    static, graph = torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        loss_of(model, static, torch.bfloat16).backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    for batch in batches:
        static.copy_(batch)
        graph.replay()


def main(loop, *flags):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    layer = nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(DEVICE)
    batches = DataLoader(Batches(delay_s=0.1 if loop == "slow-loader" else 0), batch_size=None)
    if flags:
        import stepsight

        batches = stepsight.Profiler().steps(batches)
    if loop == "graphed":
        graphed(model, batches)
    else:
        dtype = {"tf32": None, "scaler": torch.float16}.get(loop, torch.bfloat16)
        eager(torch.compile(model) if loop == "compiled" else model, batches, dtype)


main(*sys.argv[1:])
