"""Profile a training loop that uses no framework. If a W&B run is active, the results go there too."""

from __future__ import annotations

import torch

import stepsight

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(30 * 64, 256), batch_size=64)

with stepsight.Profiler(skip=20, count=5) as profiler:
    for batch in profiler.steps(loader):
        with stepsight.annotate("to_device"):
            batch = batch.to(device)
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

for summary in profiler.summaries:
    print(f"{summary.steps.mean_ms:.2f} ms a step")
