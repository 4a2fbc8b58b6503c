"""GPTs of several shapes, and a text classifier made of torch's own encoder layers."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.models.choices import Choices
from benchmarks.models.jobs.blocks import HEAD_WIDTH, Block
from benchmarks.models.jobs.loop import Supervised, train
from benchmarks.models.run import DEVICE, Run

LAYERS = 4


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int, length: int, choices: Choices) -> None:
        super().__init__()
        if choices.padded_vocabulary:
            vocabulary = math.ceil(vocabulary / 64) * 64
        self.checkpointing = choices.checkpointing
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.ModuleList(Block(width, length, causal=True, sdpa=choices.sdpa) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def train_gpt(choices: Choices, run: Run, *, vocabulary: int, width: int, batch: int, length: int) -> None:
    vocabulary, width, batch, length = map(choices.size, (vocabulary, width, batch, length))
    with torch.device(DEVICE):
        model = GPT(vocabulary, width, length, choices)
        tokens, targets = torch.randint(vocabulary, (batch, length)), torch.randint(vocabulary, (batch, length))
    train(model, (tokens, targets), choices, run)


def gpt(choices: Choices, run: Run) -> None:
    """GPT-2's width, context and vocabulary."""
    train_gpt(choices, run, vocabulary=50257, width=768, batch=8, length=1024)


def wide_gpt(choices: Choices, run: Run) -> None:
    """Many weights and few tokens, as in fine-tuning."""
    train_gpt(choices, run, vocabulary=8192, width=2560, batch=4, length=512)


def long_gpt(choices: Choices, run: Run) -> None:
    train_gpt(choices, run, vocabulary=4096, width=1024, batch=8, length=2048)


def large_gpt(choices: Choices, run: Run) -> None:
    train_gpt(choices, run, vocabulary=16384, width=1536, batch=12, length=1024)


class TextClassifier(nn.Module):
    def __init__(self, vocabulary: int, width: int, length: int, classes: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        heads = max(width // HEAD_WIDTH, 2)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.tokens(tokens) + self.positions).mean(dim=1))


def encoder(choices: Choices, run: Run) -> None:
    vocabulary, width, batch, length = map(choices.size, (30000, 768, 64, 256))
    with torch.device(DEVICE):
        model = Supervised(TextClassifier(vocabulary, width, length, classes=16), nn.CrossEntropyLoss())
        texts, labels = torch.randint(vocabulary, (batch, length)), torch.randint(16, (batch,))
    train(model, (texts, labels), choices, run)
