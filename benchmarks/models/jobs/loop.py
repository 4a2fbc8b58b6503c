"""The training loop of the models that use no framework."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import stepsight
from benchmarks.models.choices import Choices
from benchmarks.models.run import DEVICE, Run, compile_backend


def train(
    model: nn.Module,
    batch: tuple[Tensor, ...],
    choices: Choices,
    run: Run,
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
) -> None:
    """`model(*batch)` is the loss. Both are on the device already."""
    if choices.channels_last:
        model = model.to(memory_format=torch.channels_last)
        batch = tuple(each.to(memory_format=torch.channels_last) if each.ndim == 4 else each for each in batch)
    optimizer = make_optimizer(model.parameters(), lr=1e-4, fused=choices.fused_optimizer or None)
    model = compile_if_chosen(model, choices)

    with ExitStack() as stack:
        batches: Any = [batch] * run.steps
        if run.out_dir is not None:
            batches = stack.enter_context(stepsight.Profiler(**run.stepsight_options)).steps(batches)
        for inputs in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=choices.bf16):
                loss = model(*inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.end_step()


def compile_if_chosen(model: nn.Module, choices: Choices) -> Any:
    if not choices.compiled:
        return model
    mode = "reduce-overhead" if choices.cuda_graphs and not choices.tiny else None
    return torch.compile(model, backend=compile_backend(choices), mode=mode)


class Supervised(nn.Module):
    """A network and its loss, so that torch.compile sees both."""

    def __init__(self, network: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.network(inputs), targets)
