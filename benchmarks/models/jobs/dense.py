"""Models that are mostly linear layers: a recommender, and a large MLP."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn

from benchmarks.models.choices import Choices
from benchmarks.models.jobs.loop import Supervised, train
from benchmarks.models.run import DEVICE, Run


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def recommender(choices: Choices, run: Run) -> None:
    """Predicts a click from 16 categorical features."""
    ids, features, embedding, width, batch = map(choices.size, (500_000, 16, 64, 2048, 32768))
    with torch.device(DEVICE):
        tower = mlp(features * embedding, width, width, width // 2, 1)
        network = nn.Sequential(nn.Embedding(ids, embedding), nn.Flatten(), tower)
        examples, clicks = torch.randint(ids, (batch, features)), torch.rand(batch, 1).round()
    train(Supervised(network, nn.BCEWithLogitsLoss()), (examples, clicks), choices, run, torch.optim.Adam)


def large_mlp(choices: Choices, run: Run) -> None:
    features, width, batch = map(choices.size, (1024, 8192, 16384))
    with torch.device(DEVICE):
        model = Supervised(mlp(features, width, width, width, features), nn.MSELoss())
        inputs, targets = torch.randn(batch, features), torch.randn(batch, features)
    train(model, (inputs, targets), choices, run)
