"""Every Python and shell sample in the manual runs, with small real things behind the names that it takes as given."""

import json
import logging
import os
import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import PIPE, Popen

import lightning.pytorch as pl
import pasting
import pytest
import torch
import transformers
import typer.main
import wandb
from exporter import exporter
from fastapi import FastAPI
from fastapi.testclient import TestClient
from lightning.pytorch.loggers import WandbLogger
from manual import PAGES, commands, python_samples
from support import DATA, PYTHON, ROOT, OfflineRun, free_port, run, script, spans, unpack
from torch.utils.data import DataLoader

import stepsight
from stepsight.cli import app

# How a command begins, and why it is not run here. One of stepsight's is still parsed.
NOT_RUN = {
    "stepsight run --deep": "ncu needs a GPU",
    "stepsight run --tool ncu": "ncu needs a GPU",
    "ncu ": "ncu needs a GPU",
    "nsys ": "its capture range needs a GPU",
    "stepsight summarize report.nsys-rep": "it reads that command's report",
    "sbatch ": "needs Slurm: test_slurm.py submits that script",
    "docker ": "needs Docker: test_dashboards.py checks that file",
    "pip install ": "test_install.py installs the package",
    "make demo": "test_install.py runs its script",
    "make test": "it runs this test",
}
# Its samples are new files of the package. test_new_finding.py and test_trackers_adding.py add them to a copy.
EXTENDING = ROOT / "docs/how-it-works.md"
STEPS = 30

UNCHANGED = """
    import os, torch
    model = torch.nn.Linear(8, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(70, 8))
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
"""
WITH_PROFILER = "\n    import stepsight" + UNCHANGED.replace("in loader", "in stepsight.Profiler().steps(loader)")
WAITING = """
    import sys, stepsight
    for _ in stepsight.Profiler(skip=None, out_dir="triggered").steps(range(1)):
        print("in a step", flush=True)
        sys.stdin.read()
"""
SERVER = """
    import contextlib, time, fastapi, stepsight
    app = fastapi.FastAPI()

    @app.get("/")
    @stepsight.profiled(skip=0, count=1)
    def predict(): ...

    with contextlib.closing(predict):
        while not predict.summaries:
            predict()
            time.sleep(0.05)
"""


def save_two_runs(before, after):
    for folder, name in ((before, "plain"), (after, "tuned")):
        Path(folder).mkdir(parents=True)
        stepsight.summarize(DATA / f"llama-optimizer.{name}.pt.trace.json.xz").save(folder)


@pytest.fixture
def undo():
    with ExitStack() as stack:
        stack.callback(wandb.teardown)
        logger = logging.getLogger("stepsight")
        stack.callback(logger.setLevel, logger.level)
        yield stack


def lightning_sample(code):
    loader = DataLoader(pasting.samples() * 8, batch_size=4)
    model = pasting.Module(pasting.Net())
    names = pasting.paste(code, Trainer=pl.Trainer, WandbLogger=WandbLogger, model=model, loader=loader)
    if ".fit(" not in code:
        names["trainer"].fit_loop.max_epochs = 1
        names["trainer"].fit(model, loader)
        wandb.finish()
        assert len(OfflineRun().rows("stepsight/step_ms")) == 1
    assert spans() == [(20, 5)]


def transformers_sample(code):
    args = transformers.TrainingArguments(**pasting.trainer_options(max_steps=STEPS))
    pasting.paste(code, Trainer=transformers.Trainer, model=pasting.Net(), args=args, dataset=pasting.samples())
    assert spans() == [(20, 5)]


def loop_sample(code):
    model = torch.nn.Sequential(torch.nn.Linear(8, 1), torch.nn.Flatten(0))
    loop = {"model": model, "optimizer": pasting.sgd(model), "loader": DataLoader(torch.randn(STEPS, 8))}
    pasting.paste(code, **loop, augment=torch.neg, train_step=lambda batch: model(batch).backward())
    first, _ = spans()[0]
    if "windows.jsonl" in code:
        assert json.loads(Path("windows.jsonl").read_text())["step"] == first


def server_sample(code):
    names = pasting.paste(code, app=FastAPI(), prefill=str.split, decode=len)
    with TestClient(names["app"]) as client, closing(names["predict"]) as predict:
        while not predict.summaries:
            assert client.post("/predict", params={"prompt": "two words"}).json() == 2
    assert {"prefill", "decode"} <= set(predict.summaries[0].serving.phases)


def comparison_sample(code):
    save_two_runs("before", "after")
    assert pasting.paste(code)["comparison"].gate.passed


def attention_sample(code):
    q, k, v = torch.randn(3, 1, 2, 4, 16)
    scores = (q @ k.mT / 4).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf)
    torch.testing.assert_close(pasting.paste(code, q=q, k=k, v=v)["output"], scores.softmax(-1) @ v)


def padding_sample(code):
    head, hidden = torch.nn.Linear(4, 50257, bias=False), torch.randn(2, 4)
    names = pasting.paste(code, head=head, hidden=hidden)
    assert len(names["weight"]) % 64 == 0
    torch.testing.assert_close(names["logits"], head(hidden))


def clipping_sample(code):
    module = pasting.Module(pasting.Net(), lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    module = pasting.with_hook(module, pasting.paste(code)["configure_gradient_clipping"])
    assert pasting.fit(module, precision="bf16-mixed", gradient_clip_val=1).global_step == pasting.STEPS


def logging_sample(code):
    pasting.paste(code)
    assert not logging.getLogger("stepsight").isEnabledFor(logging.INFO)


# What a sample holds, and what runs it.
RUNNERS = {
    "stepsight.lightning": lightning_sample,
    "stepsight.huggingface": transformers_sample,
    "stepsight.Profiler": loop_sample,
    "stepsight.profiled": server_sample,
    "stepsight.compare": comparison_sample,
    "scaled_dot_product_attention": attention_sample,
    "functional.pad": padding_sample,
    "configure_gradient_clipping": clipping_sample,
    "logging.getLogger": logging_sample,
}
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if page != EXTENDING
    for number, code in enumerate(python_samples(page), 1)
}


@pytest.mark.parametrize("code", SAMPLES.values(), ids=SAMPLES)
def test_a_python_sample(code, undo):
    runners = [runner for text, runner in RUNNERS.items() if text in code]
    assert len(runners) == 1, f"Give this sample one entry in RUNNERS:\n{code}"
    runners[0](code)


def lay_out_files(text):
    """What a page's commands take as given."""
    for folder in ("examples", "integrations"):
        Path(folder).symlink_to(ROOT / folder)
    script(UNCHANGED if "stepsight run" in text else WITH_PROFILER, "train.py")
    script(SERVER, "app.py")
    shutil.copy(ROOT / "integrations/dcgm/counters.csv", "mine.csv")
    if "report.ncu-rep" in text:
        unpack("gpt-bf16-sections.ncu-rep", "report.ncu-rep")
    if "report.sqlite" in text:
        unpack("gpt-bf16.sqlite", "report.sqlite")
    if "BEFORE" in text:
        save_two_runs("stepsight-out/BEFORE", "stepsight-out/AFTER")
    if "compare before after" in text:
        save_two_runs("before", "after")
        shutil.copytree("before", "baseline")
    if "traces/" in text:
        Path("traces").mkdir()
        for rank in (0, 1):
            shutil.copy(DATA / "gpt-bf16.pt.trace.json.gz", f"traces/rank{rank}.pt.trace.json.gz")
    if text.startswith("stepsight summarize stepsight-out"):
        with stepsight.Profiler(trackers=[]) as profiler:
            list(profiler.steps(range(STEPS)))


def fill_in(command, undo):
    """The command, with this test's own job, exporter and port in place of the manual's."""
    if "PID" in command:
        job = undo.enter_context(Popen([PYTHON, script(WAITING)], stdin=PIPE, stdout=PIPE))
        job.stdout.readline()
        return command.replace("PID", str(job.pid))
    if "localhost:9400" in command:
        return command.replace("localhost:9400", undo.enter_context(exporter()).url)
    return command.replace("9464", str(free_port()))


def parse(command):
    _, name, *words = shlex.split(command)
    typer.main.get_command(app).commands[name].make_context(name, words)


def run_command(command, monkeypatch):
    if command.startswith("python examples/"):  # In this process, which has imported Lightning already.
        monkeypatch.setattr(sys, "argv", shlex.split(command)[1:])
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        path = os.pathsep.join((str(Path(PYTHON).parent), os.environ["PATH"]))
        # uvicorn takes a free port, and ends once it has loaded app.py.
        run("sh", "-c", command, env={"PATH": path, "UVICORN_PORT": "0", "UVICORN_LIMIT_MAX_REQUESTS": "0"})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_a_pages_commands(page, undo, monkeypatch):
    lay_out_files("\n".join(commands(page)))
    for command in commands(page):
        if command.startswith(tuple(NOT_RUN)):
            if command.startswith("stepsight"):
                parse(command)
            continue
        summaries = set(Path().rglob("summary.json"))
        run_command(fill_in(command, undo), monkeypatch)
        if re.match(r"(\w+=\w+ )?(python|stepsight run) ", command):
            assert set(Path().rglob("summary.json")) - summaries, f"{command} recorded no window"


def test_every_exception_is_needed():
    every = [command for page in PAGES for command in commands(page)]
    assert [start for start in NOT_RUN if not any(command.startswith(start) for command in every)] == []
    assert len(python_samples(EXTENDING)) == 2
