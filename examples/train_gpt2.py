"""GPT-2 (124M) as a textbook writes it. docs/tutorial.md makes it fast, one finding at a time.

python examples/train_gpt2.py
python examples/train_gpt2.py --fix fp32-matmul unfused-ops

It trains on random tokens. With no GPU the model is shrunk to a toy.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Collection

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from stepsight.lightning import StepsightCallback

FIXES = ("fp32-matmul", "unfused-ops", "unfused-attention", "misaligned-matmul", "unfused-optimizer")
GPU = torch.cuda.is_available()
LAYERS, HEADS, WIDTH, LENGTH, VOCABULARY = (12, 12, 768, 1024, 50257) if GPU else (1, 2, 32, 16, 101)
BATCH_SIZE, STEPS = 8, 30


class Attention(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[-1])
            mixed = scores.masked_fill(self.future, -math.inf).softmax(dim=-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, fused_attention: bool) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(fused_attention)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT2(nn.Module):
    def __init__(self, vocabulary: int, fused_attention: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(fused_attention) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Pretraining(pl.LightningModule):
    def __init__(self, gpt: GPT2, fused_optimizer: bool) -> None:
        super().__init__()
        self.gpt, self.fused_optimizer = gpt, fused_optimizer

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.gpt(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=self.fused_optimizer or None)


def train(fixed: Collection[str], *callbacks: pl.Callback) -> None:
    pl.seed_everything(0, verbose=False)
    vocabulary = math.ceil(VOCABULARY / 64) * 64 if "misaligned-matmul" in fixed else VOCABULARY
    model = Pretraining(GPT2(vocabulary, "unfused-attention" in fixed), "unfused-optimizer" in fixed)
    if "unfused-ops" in fixed:
        model.gpt.compile(backend="inductor" if GPU else "eager")

    texts = torch.randint(VOCABULARY, (STEPS * BATCH_SIZE, LENGTH + 1))
    loader = DataLoader([(text[:-1], text[1:]) for text in texts], BATCH_SIZE, pin_memory=GPU)
    trainer = pl.Trainer(
        callbacks=[*callbacks, StepsightCallback(skip=20, count=5)],
        precision="bf16-mixed" if "fp32-matmul" in fixed else "32-true",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fix", nargs="+", default=[], choices=FIXES, help="the findings whose fixes to apply")
    train(parser.parse_args().fix)
