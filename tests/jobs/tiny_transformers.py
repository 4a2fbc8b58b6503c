"""A small model and its data in a real transformers Trainer."""

import time

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self, fail_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        self.calls, self.fail_at = 0, fail_at

    def forward(self, x, labels):
        self.calls += 1
        if self.calls == self.fail_at:
            raise KeyError("mine")
        if not self.training:
            time.sleep(0.3)
        return {"loss": (self.layer(x)[:, 0] - labels).square().mean()}


class Samples(torch.utils.data.Dataset):
    def __init__(self, size, delay=0):
        self.size, self.delay = size, delay

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.delay)
        return {"x": torch.full((4,), index / 10), "labels": torch.tensor(1.0)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Samples(8)[index] for index in range(8))


def trainer(*callbacks, model=None, data=None, kind=Trainer, **options):
    defaults = {"max_steps": 8, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments("trainer", use_cpu=True, disable_tqdm=True, **defaults | options)
    data = Samples(64) if data is None else data
    return kind(model or Model(), arguments, train_dataset=data, eval_dataset=Samples(2), callbacks=list(callbacks))
