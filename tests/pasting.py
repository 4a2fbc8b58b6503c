"""Pasting a fix's lines into small real jobs."""

import concurrent.futures
import functools
import math
import re
from contextlib import closing

import lightning.pytorch as pl
import lightning_utilities
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from stepsight import profiled
from stepsight.summary.fixes import split_fix

IMPORTED = {
    "concurrent": concurrent,
    "functools": functools,
    "lightning_utilities": lightning_utilities,
    "math": math,
    "torch": torch,
    "transformers": transformers,
    "DataLoader": DataLoader,
    "TrainingArguments": transformers.TrainingArguments,
}
STEPS = 4


def lines_of(fix, *snippets):
    """The paragraphs of a fix's block, which must consist of these snippets."""
    code = split_fix(fix).code
    template = re.escape("\n\n".join(snippet.template for snippet in snippets))
    assert re.fullmatch(re.sub(r"\\\$(\\\{\w+\\\}|\w+)", ".*", template), code), code
    return code.split("\n\n")


def paste(lines, own=(), options=None, **names):
    """Run the lines, with the job's own arguments in place of `...`. Gives the variables that they leave."""
    code = re.sub(r"\(\s*\.\.\.,", "(*own, **options,", lines if isinstance(lines, str) else "\n\n".join(lines))
    names = {**IMPORTED, **names, "own": own, "options": options or {}}
    exec(compile(code, "pasted.py", "exec"), names)
    return names


class Net(nn.Module):
    """Notes the type in which its products came out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
        self.computed_in = None

    def forward(self, x, labels):
        output = self.layers(x)[:, 0]
        self.computed_in = output.dtype
        return {"loss": (output.float() - labels).square().mean()}


def samples():
    rows = torch.randn(4 * STEPS, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": row.sum()} for row in rows]


def batches(device="cpu", data=None):
    loader = DataLoader(data or samples(), batch_size=4)
    return [{name: tensor.to(device) for name, tensor in batch.items()} for batch in loader]


def language_model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**{"vocab_size": 101, "eos_token_id": None, **sizes, **options})
    return transformers.LlamaForCausalLM(config)


def texts():
    rows = torch.randint(3, 101, (4 * STEPS, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


class Module(pl.LightningModule):
    """As most do, it calls a layer from `training_step`, and has no `forward`."""

    def __init__(self, net, make_optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = net, make_optimizer

    def compute_loss(self, batch):
        return self.net(**batch)["loss"]

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self)


def with_hook(module, hook):
    """The LightningModule, with a pasted method."""
    module.__class__ = type("Pasted", (type(module),), {hook.__name__: hook})
    return module


def lightning_options(device="cpu", **options):
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False)
    return {"accelerator": device, "devices": 1, "max_epochs": 1, **quiet, **options}


def fit(module, data=None, device="cpu", **options):
    trainer = pl.Trainer(**lightning_options(device, **options))
    trainer.fit(module, DataLoader(data or samples(), batch_size=4))
    return trainer


def trainer_options(device="cpu", **options):
    quiet = {"output_dir": "trainer", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return {"use_cpu": device == "cpu", "max_steps": STEPS, "per_device_train_batch_size": 4, **quiet, **options}


def train(model, args=None, data=None, **options):
    args = args or transformers.TrainingArguments(**trainer_options())
    trainer = transformers.Trainer(model, args, train_dataset=data or samples(), **options)
    trainer.train()
    return trainer


def loop(model, data=None, optimizer=None, device="cpu", compute_loss=None):
    optimizer = optimizer or sgd(model)
    for batch in batches(device, data):
        optimizer.zero_grad()
        (compute_loss(batch) if compute_loss else model(**batch)["loss"]).backward()
        optimizer.step()


def run_in(framework, model, data=None):
    """Train with a framework's defaults. Under Lightning the model is a `Module`."""
    if framework == "lightning":
        return fit(model, data)
    return train(model, data=data) if framework == "transformers" else loop(model, data)


def serve(handler, *arguments):
    """Call it as a server would: profiled, and from a thread of a pool."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool, closing(profiled(skip=None, trackers=[])) as decorator:
        return pool.submit(decorator(handler), *arguments).result()


def assert_same_weights(one, other, **tolerance):
    weights = [[each.detach().cpu() for each in model.parameters()] for model in (one, other)]
    torch.testing.assert_close(*weights, **tolerance)
