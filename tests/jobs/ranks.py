"""Data-parallel training in which one rank's loader is slow. Each named case leaves its windows in a folder so named.

torchrun starts the cases `ddp`, `fsdp` and `trainer`. `lightning-ddp` and `lightning-ddp_spawn` start themselves.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist

import stepsight

parser = argparse.ArgumentParser()
parser.add_argument("cases", nargs="+")
parser.add_argument("--ranks")
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--slow", type=int, default=1)
parser.add_argument("--delay-ms", type=float, default=200)
parser.add_argument("--device", default="cpu")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--kill", type=int, help="This rank dies in the window.")
args = parser.parse_args()
STEPS = 10
# With more threads than cores, OpenMP spins, and a tiny product can take as long as the planted delay.
torch.set_num_threads(1)


def options(case):
    return {"skip": 4, "count": 5, "out_dir": case, "ranks": args.ranks}


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(args.width, args.width) for _ in range(3)]
    return torch.nn.Sequential(*layers).to(args.device)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * dist.get_world_size()

    def __getitem__(self, index):
        if dist.get_rank() == args.slow:
            time.sleep(args.delay_ms / 1e3)
        return {"x": torch.full((args.width, args.width), index / 100)}


def loop(case, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with stepsight.Profiler(**options(case)) as profiler:
        for step, batch in enumerate(profiler.steps(Batches()[index] for index in range(STEPS))):
            if dist.get_rank() == args.kill and step == 7:
                os.kill(os.getpid(), signal.SIGKILL)
            with stepsight.annotate("forward"):
                loss = model(batch["x"].to(args.device)).square().mean()
            with stepsight.annotate("backward"):
                loss.backward()
            with stepsight.annotate("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
    print(f"{case}: rank {dist.get_rank()} has {len(profiler.summaries)} summaries\n", end="", flush=True)


def fsdp(case):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh(args.device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    loop(case, model)


def trainer(case):
    from transformers import Trainer, TrainingArguments

    from stepsight.huggingface import StepsightCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x):
            return {"loss": self.net(x).square().mean()}

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(
        "trainer-out", use_cpu=True, ddp_backend="gloo", max_steps=STEPS, per_device_train_batch_size=1, **quiet
    )
    Trainer(Model(), arguments, train_dataset=Batches(), callbacks=[StepsightCallback(**options(case))]).train()


if args.cases[0].startswith("lightning"):
    import lightning.pytorch as pl
    import tiny

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, batch_idx):
            return self.net(batch["x"]).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(Batches())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)


def lightning(case):
    from stepsight.lightning import StepsightCallback

    setup = {"strategy": case.partition("-")[2], "num_nodes": args.nodes, "devices": 2 // args.nodes}
    tiny.trainer(pl, StepsightCallback(**options(case)), logger=pl.loggers.CSVLogger("logs"), **setup).fit(Module())


if __name__ == "__main__":
    if args.cases[0].startswith("lightning"):
        lightning(args.cases[0])
    else:
        if args.device == "cuda":
            torch.cuda.set_device(0)
        dist.init_process_group(args.backend)
        cases = {"ddp": lambda case: loop(case, torch.nn.parallel.DistributedDataParallel(network()))}
        for name in args.cases:
            (cases | {"fsdp": fsdp, "trainer": trainer})[name](name)
        dist.barrier()
        dist.destroy_process_group()
