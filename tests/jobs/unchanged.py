"""Training loops that know nothing of stepsight. `unchanged.py LOOP...` runs each in a forked process and a folder.

Each makes 12 updates, and leaves `state.json`: a digest of its weights and of the random generator, and what
torch.compile did.
"""

import hashlib
import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

UPDATES, BATCH = 12, 4


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 8))


def loader(batches, **options):
    return DataLoader(TensorDataset(torch.randn(batches * BATCH, 8)), batch_size=BATCH, shuffle=True, **options)


def adam(model):
    return torch.optim.Adam(model.parameters())


def train(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def plain():
    optimizer = adam(model := network())
    for (x,) in loader(UPDATES):
        train(model, optimizer, x)
    return model


def logged():
    import wandb

    with wandb.init() as run:
        optimizer = adam(model := network())
        for step, (x,) in enumerate(loader(UPDATES)):
            train(model, optimizer, x)
            run.log({"loss": step})
    return model


def no_loader():
    optimizer = adam(model := network())
    for _ in range(UPDATES):
        train(model, optimizer, torch.randn(BATCH, 8))
    return model


def one_batch():
    optimizer = adam(model := network())
    (x,) = next(iter(loader(3)))
    for _ in range(UPDATES):
        train(model, optimizer, x)
    return model


def stops_with_break():
    optimizer = adam(model := network())
    for step, (x,) in enumerate(loader(99, num_workers=1), 1):
        train(model, optimizer, x)
        if step == UPDATES:
            break
    time.sleep(0.5)
    return model


def accumulation():
    optimizer = adam(model := network())
    for index, (x,) in enumerate(loader(3 * UPDATES), 1):
        model(x).square().mean().backward()
        if index % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    return model


def fetches_ahead():
    optimizer, batches = adam(model := network()), iter(loader(3 * UPDATES))
    for _ in range(UPDATES):
        for (x,) in [next(batches) for _ in range(3)]:
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def scaler():
    optimizer, scale = adam(model := network()), torch.amp.GradScaler("cpu")
    for step, (x,) in enumerate(loader(UPDATES)):
        scale.scale(model(x).square().mean() * (torch.inf if step in (0, 1, 5) else 1)).backward()
        scale.step(optimizer)
        scale.update()
        optimizer.zero_grad()
    return model


def two_optimizers(batches=None):
    generator, critic = network(), network()
    first, second = adam(critic), adam(generator)
    for (x,) in batches or loader(UPDATES):
        train(critic, first, x)
        train(nn.Sequential(generator, critic), second, x)
    return generator


def two_optimizers_no_loader():
    return two_optimizers([(torch.randn(BATCH, 8),)] * UPDATES)


def two_loaders():
    optimizer = adam(model := network())
    for (x,), (y,) in zip(loader(UPDATES), loader(UPDATES), strict=True):
        train(model, optimizer, torch.cat([x, y]))
    return model


def closure():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)
    for (x,) in loader(UPDATES):

        def loss(x=x):
            optimizer.zero_grad()
            (value := model(x).square().mean()).backward()
            return value

        optimizer.step(loss)
    return model


def validates():
    """Both ways to turn gradients off, before training, in an epoch and after it."""
    optimizer, training, validation = adam(model := network()), loader(UPDATES // 3), loader(5)

    def validate():
        for (x,) in validation:
            with torch.no_grad():
                model(x)
                time.sleep(0.02)

    validate()
    for _ in range(3):
        for index, (x,) in enumerate(training):
            train(model, optimizer, x)
            if index == 1:
                torch.no_grad()(validate)()
        validate()
    return model


def on_a_thread():
    optimizer = adam(model := network())
    thread = threading.Thread(target=lambda: [train(model, optimizer, x) for (x,) in loader(UPDATES)])
    thread.start()
    thread.join()
    return model


def compiled_model():
    optimizer = adam(model := network())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for (x,) in loader(UPDATES):
        train(compiled, optimizer, x)
    return model


def compiled_optimizer():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.1 * parameter.grad)

    optimizer = Descent((model := network()).parameters(), {})
    update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    for (x,) in loader(UPDATES):
        model(x).square().mean().backward()
        update()
        optimizer.zero_grad()
    return model


def compiled_step():
    optimizer, step = adam(model := network()), torch.compile(train, backend="eager")
    for (x,) in loader(UPDATES):
        step(model, optimizer, x)
    return model


def fabric():
    from lightning.fabric import Fabric

    launched = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = launched.setup(model := network(), adam(model))
    for (x,) in launched.setup_dataloaders(loader(UPDATES)):
        launched.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer, batches = accelerator.prepare(model := network(), adam(model), loader(UPDATES))
    for _ in range(3):
        for (x,) in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    return model


def distributed():
    torch.distributed.init_process_group("gloo")
    optimizer = adam(model := network())
    parallel = nn.parallel.DistributedDataParallel(model)
    for (x,) in loader(UPDATES):
        train(parallel, optimizer, x)
    del parallel  # If it outlived gloo's group, it would end that with the GIL held, and torch can deadlock there.
    torch.distributed.destroy_process_group()
    return model


def run(name):
    torch.manual_seed(0)
    model = globals()[name]()
    tensors = [*(each.detach().float() for each in model.parameters()), torch.get_rng_state()]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
    state = {"digest": digest, "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}
    Path("state.json").write_text(json.dumps(state))


def run_in_folder(name):
    os.mkdir(name)
    os.chdir(name)
    with open("stderr.txt", "w") as errors:
        os.dup2(errors.fileno(), 2)
    run(name)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit(run(sys.argv[1]))
    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run_in_folder, args=(name,))
        process.start()
        process.join()
