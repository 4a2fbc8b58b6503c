"""A VGG with batch norm, a U-Net and a vision transformer."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.choices import Choices
from benchmarks.models.jobs.blocks import Block
from benchmarks.models.jobs.loop import Supervised, train
from benchmarks.models.run import DEVICE, Run

CLASSES = 1000
CHANNELS = (64, 128, 256, 512)


def double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def vgg(choices: Choices, run: Run) -> None:
    channels, batch, side = [3, *map(choices.size, CHANNELS)], choices.size(128), 8 * choices.size(16)
    with torch.device(DEVICE):
        stages = [nn.Sequential(double_convolution(*pair), nn.MaxPool2d(2)) for pair in pairwise(channels)]
        network = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], CLASSES))
        images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    sgd = partial(torch.optim.SGD, momentum=0.9)
    train(Supervised(network, nn.CrossEntropyLoss()), (images, labels), choices, run, sgd)


class UNet(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.stem = double_convolution(3, channels[0])
        self.down = nn.ModuleList(double_convolution(*pair) for pair in pairwise(channels))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in pairwise(channels[::-1]))
        self.up = nn.ModuleList(double_convolution(*pair) for pair in pairwise(channels[::-1]))
        self.head = nn.Conv2d(channels[0], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(functional.max_pool2d(x, 2))
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skips.pop(), widen(x)], dim=1))
        return self.head(x)


def unet(choices: Choices, run: Run) -> None:
    batch, side = choices.size(48), 8 * choices.size(16)
    with torch.device(DEVICE):
        model = Supervised(UNet([choices.size(each) for each in CHANNELS[:3]]), nn.BCEWithLogitsLoss())
        images, masks = torch.randn(batch, 3, side, side), torch.rand(batch, 1, side, side).round()
    train(model, (images, masks), choices, run, torch.optim.Adam)


class VisionTransformer(nn.Module):
    def __init__(self, side: int, patch: int, width: int, sdpa: bool) -> None:
        super().__init__()
        length = (side // patch) ** 2 + 1
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, length, causal=False, sdpa=sdpa) for _ in range(4)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.blocks(x)[:, 0]))


def vit(choices: Choices, run: Run) -> None:
    batch, patch, width = map(choices.size, (128, 16, 768))
    side = 14 * patch
    with torch.device(DEVICE):
        model = Supervised(VisionTransformer(side, patch, width, choices.sdpa), nn.CrossEntropyLoss())
        images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    train(model, (images, labels), choices, run)
