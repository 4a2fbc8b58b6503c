"""A tiny Lightning model for the tests, and a script that trains it."""

import argparse
import importlib
import os
import signal
import time

import torch
from torch.utils.data import DataLoader


def model_class(pl):
    class Tiny(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
            self.losses = []

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).square().mean()
            self.losses.append(loss.detach())
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            return self.net(batch)

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Tiny


def loader(batches, **options):
    return DataLoader(torch.linspace(-1, 1, batches * 32).reshape(-1, 8), batch_size=4, **options)


def trainer(pl, *callbacks, **options):
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False)
    defaults = {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0, "log_every_n_steps": 1, **quiet}
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


if __name__ in ("__main__", "__mp_main__"):
    parser = argparse.ArgumentParser()
    parser.add_argument("--package", default="lightning.pytorch")
    parser.add_argument("--callback", nargs=3, type=int, metavar=("SKIP", "COUNT", "EVERY"))
    parser.add_argument("--batches", type=int, default=12)
    parser.add_argument("--strategy")
    parser.add_argument("--wandb", action="store_true")
    parser.add_argument("--signal", nargs=2, metavar=("NAME", "BATCH"))
    args = parser.parse_args()
    pl = importlib.import_module(args.package)

    class Job(model_class(pl)):
        def training_step(self, batch, batch_idx):
            if args.signal and batch_idx == int(args.signal[1]):
                os.kill(os.getpid(), signal.Signals[args.signal[0]])
                time.sleep(0.05)
            return super().training_step(batch, batch_idx)


if __name__ == "__main__":
    from stepsight.lightning import StepsightCallback

    callbacks, options = [], {}
    if args.callback:
        callbacks.append(StepsightCallback(*args.callback[:2], every=args.callback[2] or None))
    if args.strategy:
        options.update(strategy=args.strategy, devices=2)
    if args.wandb:
        options.update(logger=pl.loggers.WandbLogger())
    print("the job sees", os.environ.get("BUILD_FLAVOUR", "nothing")[::-1])
    trainer(pl, *callbacks, **options).fit(Job(), loader(args.batches))
