"""A language model with several common mistakes in it. Run it, apply its top finding, and run it again.

python examples/slow_training.py
python examples/slow_training.py --fix fp32-matmul
python examples/slow_training.py --fix fp32-matmul --fix input-stall
"""

from __future__ import annotations

import argparse
import hashlib
import random
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stepsight.lightning import StepsightCallback

FIXES = ("fp32-matmul", "input-stall", "unfused-ops", "misaligned-matmul", "host-sync")


class Documents(Dataset):
    """Makes up text, and tokenizes it word by word in Python."""

    def __init__(self, size: int, length: int, vocabulary: int) -> None:
        self.size, self.length, self.vocabulary = size, length, vocabulary

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> torch.Tensor:
        rng = random.Random(index)
        words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(self.length + 1)]
        return torch.tensor([int(hashlib.sha1(word.encode()).hexdigest(), 16) % self.vocabulary for word in words])


class LanguageModel(pl.LightningModule):
    def __init__(self, width: int, layers: int, vocabulary: int, reads_loss: bool) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.embedding = nn.Embedding(vocabulary, width)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.reads_loss, self.total_loss = reads_loss, 0.0

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(batch.shape[1] - 1, device=self.device)
        logits = self.head(self.encoder(self.embedding(batch[:, :-1]), mask=mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], *_: Any) -> None:
        self.total_loss += outputs["loss"].item() if self.reads_loss else outputs["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=self.device.type == "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fix", action="append", default=[], choices=FIXES, help="a finding to apply")
    fixed = parser.parse_args().fix

    gpu = torch.cuda.is_available()
    width, layers, length, batch_size, words = (1024, 4, 512, 32, 50257) if gpu else (64, 1, 128, 8, 501)
    precision = "bf16-mixed" if "fp32-matmul" in fixed else "32-true"
    workers = (8 if gpu else 1) if "input-stall" in fixed else 0
    vocabulary = words + -words % 64 if "misaligned-matmul" in fixed else words

    pl.seed_everything(0, verbose=False)
    loader = DataLoader(Documents(30 * batch_size, length, words), batch_size, num_workers=workers, pin_memory=gpu)
    trainer = pl.Trainer(
        callbacks=[StepsightCallback(skip=20, count=5)],
        devices=1,
        precision=precision,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = LanguageModel(width, layers, vocabulary, reads_loss="host-sync" not in fixed)
    trainer.fit(torch.compile(model) if "unfused-ops" in fixed else model, loader)


if __name__ == "__main__":
    main()
