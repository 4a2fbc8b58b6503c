"""What profiling costs a training job before, inside and after a window, and how long it stalls at the edges.

    python benchmarks/overhead.py [--rounds N] [--models launch-bound,gpu-bound] [--tools off,torch,...]

It is meant for a GPU. With none it trains tiny models on the CPU, which only shows that it runs.

Each round runs every tool once, in a new process and a shuffled order. Step time is the wall time of a stretch of
steps between two synchronizations. "before" is set against that round's unprofiled process. "inside" and "after" are
set against the same process's "before", and "after" is corrected by the unprofiled process's own drift. The stall is
the time from a step before the window to three after it, less what those steps would have taken.

Processes differ by more than a callback costs, so `paired` also lets a job with and without one take turns in one.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOOLS = ("off", "torch", "nsys", "lightning", "plain-nsys")
# Width, layers, batch and sequence length; then the steps in a stretch.
MODELS = {"launch-bound": ((256, 4, 8, 64), 300), "gpu-bound": ((1024, 4, 64, 512), 50)}
ON_THE_CPU = ((64, 1, 2, 8), 30)
WARM_UP, COUNT, MARGIN = 20, 5, 3
SETTLE_S = 5  # For the analysis to end, so that "after" is what lingers.


def train(model: str, tool: str, window: bool = True) -> dict[str, float]:
    """Milliseconds a step in each stretch, and for the stall."""
    import lightning.pytorch as pl
    import torch

    sys.path.insert(0, str(ROOT / "examples"))
    from train_lightning import Denoiser

    from stepsight.lightning import StepsightCallback

    gpu = torch.cuda.is_available()
    (width, layers, size, length), stretch = MODELS[model] if gpu else ON_THE_CPU
    if not gpu:
        torch.set_num_threads(1)
    skip = WARM_UP + stretch + MARGIN
    settled = skip + COUNT + MARGIN
    # Each is read just before its step begins. The first step of a window also pays for its start.
    marks = [
        WARM_UP,
        skip - MARGIN,
        skip + 1,
        skip + COUNT - 1,
        settled,
        settled + WARM_UP,
        settled + WARM_UP + stretch,
    ]
    times: list[float] = []

    class Timed(Denoiser):
        def on_train_batch_end(self, outputs: object, batch: object, index: int) -> None:
            if index + 1 in marks:
                torch.accelerator.synchronize() if gpu else None
                times.append(time.perf_counter())
            if index + 1 == settled:
                time.sleep(SETTLE_S)
            if tool == "plain-nsys" and gpu and index + 1 in (skip, skip + COUNT):
                (torch.cuda.profiler.start if index + 1 == skip else torch.cuda.profiler.stop)()

    options: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    if tool in ("torch", "nsys"):
        options["callbacks"] = [StepsightCallback(skip, COUNT)]
    if tool == "lightning":
        schedule = torch.profiler.schedule(wait=skip - 1, warmup=1, active=COUNT, repeat=1)
        options["profiler"] = pl.profilers.PyTorchProfiler(".", "profile", schedule=schedule)
    batch = torch.randn(size, length, width, pin_memory=gpu)
    trainer = pl.Trainer(devices=1, precision="bf16-mixed" if gpu else "32-true", max_epochs=1, **options)
    steps = marks[-1] if window else marks[1]
    trainer.fit(Timed(width, layers), torch.utils.data.DataLoader([batch] * steps, batch_size=None))

    def span_ms(first: int, last: int) -> float:
        return (times[last] - times[first]) * 1e3

    before = span_ms(0, 1) / stretch
    if not window:
        return {"before": before}
    inside = span_ms(2, 3) / (COUNT - 2)
    stall = span_ms(1, 4) - COUNT * inside - 2 * MARGIN * before
    return {"before": before, "inside": inside, "after": span_ms(5, 6) / stretch, "stall": stall}


def paired(model: str, rounds: int) -> list[float]:
    train(model, "off", window=False)
    orders = [("off", "torch")[:: 1 if turn % 2 else -1] for turn in range(rounds)]
    pairs = [{tool: train(model, tool, window=False)["before"] for tool in order} for order in orders]
    return [100 * (pair["torch"] / pair["off"] - 1) for pair in pairs]


def in_new_process(model: str, tool: str, rounds: int) -> Any:
    from stepsight.tools import find_tool

    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, str(Path(__file__).absolute()), "--job", model, tool, f"--rounds={rounds}"]
        env = dict(os.environ)
        if tool == "nsys":  # GPU metrics are off under both: this nsys drops the flag that asks for them.
            (shim := Path(folder, "nsys")).write_text(
                '#!/bin/bash\nfor word; do [[ $word == --gpu-metrics* ]] || words+=("$word"); done\n'
                f'exec "{find_tool("nsys")}" "${{words[@]}}"\n'
            )
            shim.chmod(0o755)
            env["STEPSIGHT_NSYS"], job = str(shim), [sys.executable, "-m", "stepsight", "run", "--", *job]
        elif tool == "plain-nsys":
            job = [
                find_tool("nsys"),
                "profile",
                f"--command-file={ROOT.absolute()}/integrations/nsys/window.args",
                *job,
            ]
        done = subprocess.run(job, cwd=folder, env=env, capture_output=True, text=True, timeout=300, check=False)
        summaries = [json.loads(file.read_text()) for file in Path(folder).glob("stepsight-out/*/summary.json")]
        if done.returncode or [each["source"]["tool"] for each in summaries] != [tool] * (tool in ("torch", "nsys")):
            sys.exit(f"{tool} failed:\n{done.stdout}{done.stderr}")
        return json.loads(Path(folder, "result.json").read_text())


def interval(values: list[float], unit: str) -> str:
    from stepsight.analysis.noise import critical_t

    error = critical_t(len(values) - 1, 0.05) * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):+.2f} ± {error:.2f}{unit}"


def compare(model: str, tools: list[str], rounds: int) -> None:
    dice, runs = random.Random(0), []
    for _ in range(rounds):
        runs.append({tool: in_new_process(model, tool, rounds) for tool in dice.sample(tools, len(tools))})
        print(json.dumps({model: runs[-1]}), file=sys.stderr, flush=True)
    print(f"{model}: {statistics.median(run['off']['before'] for run in runs):.2f} ms a step unprofiled; 95% intervals")
    for tool in (each for each in tools if each != "off"):
        pairs = [(run[tool], run["off"]) for run in runs]
        ratios = {
            "before": [own["before"] / off["before"] for own, off in pairs],
            "inside": [own["inside"] / own["before"] for own, _ in pairs],
            "after": [own["after"] / own["before"] * off["before"] / off["after"] for own, off in pairs],
        }
        shown = [f"{name} {interval([100 * (each - 1) for each in values], '%')}" for name, values in ratios.items()]
        print(f"  {tool}: {', '.join(shown)}, stall {interval([own['stall'] for own, _ in pairs], ' ms')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--tools", default=",".join([*TOOLS, "paired"]))
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        model, tool = args.job
        result = paired(model, 2 * args.rounds) if tool == "paired" else train(model, tool)
        Path("result.json").write_text(json.dumps(result))
        return
    asked = args.tools.split(",")
    for model in args.models.split(","):
        if tools := [tool for tool in TOOLS[1:] if tool in asked]:
            compare(model, ["off", *tools], args.rounds)
        if "paired" in asked:
            print(f"{model}, in one process: before {interval(in_new_process(model, 'paired', args.rounds), '%')}")


if __name__ == "__main__":
    main()
