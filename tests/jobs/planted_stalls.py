"""`planted_stalls.py FRONT_END` is a long run with one of each stall in it. It prints its own wall clock."""

import gc
import json
import sys
import time

import torch
from torch import save

from stepsight import Profiler, annotate

STEPS = 400
SLEEP, CHECKPOINT, COLLECTION, FETCH, VALIDATION, COMPILATION = 60, 120, 180, 240, 300, 340


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.8)
        return int, ()


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(0.7 if index == FETCH else 0.001)
        return torch.ones(8)


class SlowToFree:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.6)


def slow_compiler(graph, inputs):
    time.sleep(0.5)
    return graph.forward


def work(model, batch, step):
    if step == SLEEP:
        time.sleep(2)  # planted: sleep
    if step == COLLECTION:
        SlowToFree()
        gc.collect()
    if step == COMPILATION:
        compiled(batch)
    time.sleep(0.003)
    return model(batch).sum()


def loop():
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    began = time.perf_counter()
    with Profiler(skip=10, count=2, live_interval_s=None) as profiler:
        for step, batch in enumerate(profiler.steps(torch.utils.data.DataLoader(Batches()))):
            work(model, batch, step).backward()
            optimizer.step()
            if step == CHECKPOINT:
                save({"model": model.state_dict(), "more": SlowToSave()}, "saved.pt")
            if step == VALIDATION:
                with annotate("validation"):
                    time.sleep(0.5)
    return time.perf_counter() - began


def lightning():
    import lightning.pytorch as pl
    import tiny

    from stepsight.lightning import StepsightCallback

    class Model(tiny.model_class(pl)):
        def on_fit_start(self):
            self.began = time.perf_counter()

        def training_step(self, batch, batch_idx):
            return work(self.net, batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            time.sleep(0.5)

        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.8)

    class SaveOnce(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == CHECKPOINT:
                trainer.save_checkpoint("saved.ckpt")

    callback, model = StepsightCallback(skip=10, count=2), Model()
    options = {"limit_val_batches": 1, "val_check_interval": VALIDATION, "num_sanity_val_steps": 0}
    tiny.trainer(pl, callback, SaveOnce(), **options).fit(model, torch.utils.data.DataLoader(Batches()), tiny.loader(1))
    return time.perf_counter() - model.began


if __name__ == "__main__":
    compiled = torch.compile(lambda batch: batch + 1, backend=slow_compiler)
    print(json.dumps(globals()[sys.argv[1]]()))
