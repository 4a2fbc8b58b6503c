"""Train a small transformer with Lightning, and let stepsight say where a step's time goes.

    python examples/train_lightning.py                          # torch.profiler records the window
    stepsight run -- python examples/train_lightning.py         # Nsight Systems does, with GPU counters
    stepsight run --deep -- python examples/train_lightning.py  # Nsight Compute then measures the main kernels

Try --precision 32-true and --pageable to see the tensor-core and copy figures move.
"""

from __future__ import annotations

import argparse
import os

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import DataLoader

from stepsight.cli.doctor.checks import has_wandb_key
from stepsight.lightning import StepsightCallback


class Denoiser(pl.LightningModule):
    """Learns to recover a sequence of feature vectors from a noisy copy."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, width)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        guess = self.head(self.encoder(batch + 0.5 * torch.randn_like(batch)))
        loss = nn.functional.mse_loss(guess, batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=self.device.type == "cuda")


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default="bf16-mixed" if gpu else "32-true")
    parser.add_argument("--pageable", action="store_true", help="keep the batches in pageable memory, not pinned")
    parser.add_argument("--batch-size", type=int, default=64 if gpu else 8)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    width, layers, length = (1024, 4, 512) if gpu else (64, 2, 32)
    batches = [torch.randn(args.batch_size, length, width) for _ in range(4)]
    if gpu and not args.pageable:
        batches = [batch.pin_memory() for batch in batches]
    if not has_wandb_key():
        os.environ.setdefault("WANDB_MODE", "offline")

    logger = WandbLogger(project="stepsight-demo")
    trainer = pl.Trainer(
        callbacks=[StepsightCallback(skip=20, count=5)],  # The one line that profiling needs.
        logger=logger,
        devices=1,
        precision=args.precision,
        max_epochs=1,
        log_every_n_steps=25,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Denoiser(width, layers), DataLoader([batches[i % 4] for i in range(args.steps)], batch_size=None))
    logger.experiment.finish()


if __name__ == "__main__":
    main()
