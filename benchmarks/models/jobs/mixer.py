"""An MLP-Mixer under Lightning."""

from __future__ import annotations

from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.models.choices import Choices
from benchmarks.models.jobs.loop import Supervised, compile_if_chosen
from benchmarks.models.run import DEVICE, Run
from stepsight.lightning import StepsightCallback

CLASSES = 200
PATCHES_A_SIDE = 16


def feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, patches: int, width: int) -> None:
        super().__init__()
        self.patch_norm, self.across_patches = nn.LayerNorm(width), feed_forward(patches, width)
        self.channel_norm, self.across_channels = nn.LayerNorm(width), feed_forward(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across_patches(self.patch_norm(x).transpose(1, 2)).transpose(1, 2)
        return x + self.across_channels(self.channel_norm(x))


class Mixer(nn.Module):
    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.blocks = nn.Sequential(*(MixerBlock(PATCHES_A_SIDE**2, width) for _ in range(4)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(self.patches(images).flatten(2).transpose(1, 2))
        return self.head(self.norm(x).mean(dim=1))


class Classifier(lightning.LightningModule):
    def __init__(self, network: nn.Module, choices: Choices) -> None:
        super().__init__()
        self.model = compile_if_chosen(Supervised(network, nn.CrossEntropyLoss()), choices)
        self.fused_optimizer = choices.fused_optimizer

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self.fused_optimizer or None)


class Timer(lightning.Callback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_train_batch_end(self, *args: Any) -> None:
        self.run.end_step()


def fit(choices: Choices, run: Run) -> None:
    batch, patch, width = map(choices.size, (128, 8, 512))
    side = PATCHES_A_SIDE * patch
    with torch.device(DEVICE):
        network = Mixer(patch, width)
        images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    callbacks: list[lightning.Callback] = [Timer(run)]
    if run.out_dir is not None:
        callbacks.append(StepsightCallback(**run.stepsight_options))
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        precision="bf16-mixed" if choices.bf16 else "32-true",
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(network, choices), DataLoader([(images, labels)] * run.steps, batch_size=None))
