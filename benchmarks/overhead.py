"""What profiling costs a training job before, inside and after a window, and how long it stalls at the edges.

    python benchmarks/overhead.py [--copies N] [--turns N] [--models launch-bound,gpu-bound] [--tools torch,...]

It is meant for a GPU. With none it trains tiny models on the CPU, which only shows that it runs. A tool can be given
a variable, as in `--tools torch,torch+TEARDOWN_CUPTI=0`. Three controls run only when named: `empty`, a callback
that does nothing, `plain-torch`, a window of torch.profiler with no stepsight, and `plain-cuda`, one of CUDA alone.

A machine's speed drifts within a second by far more than is measured here. So a job for each tool and an unprofiled one
are alive at once, and take turns of two steps on one core, in a shuffled order. A job's pace is its step time over the
unprofiled job's in the same round. It trains bare, then with its tool, records one window, and trains on.

    before  its pace with the tool, over its bare pace. Under nsys a job is never bare, and that pace counts as 1
    after   the same, once the window has been analysed
    inside  the window's inner timed steps, over the steps just before it
    whole   the time that the window costs: its start, its timed steps, its detail step and its end
    stall   the time lost in steps that took over twice the usual, from the window's start to 0.5 s after its end

The 95% intervals are over the copies of that set of jobs.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from overhead_job import COUNT, LEAD, MODELS, NEVER_BARE

from stepsight.analysis.noise import critical_t
from stepsight.system.tools import find_tool

HERE = Path(__file__).absolute().parent
OWN, PEERS = ("torch", "nsys"), ("lightning", "plain-nsys")
SETTLE_S = 5  # For the analyses to end, so that "after" is what lingers.
# GPU metrics are off under both kinds of nsys: this one drops the flag that asks for them.
NSYS_SHIM = (
    '#!/bin/bash\nfor word; do [[ $word == --gpu-metrics* ]] || words+=("$word"); done\nexec "{}" "${{words[@]}}"\n'
)


@dataclass
class Job:
    name: str
    folder: Path
    process: subprocess.Popen[bytes]
    server: socket.socket
    line: Connection | None = None
    turns: dict[str, list[list[float]]] = field(default_factory=dict)  # By stage: each turn's steps, in ms.
    ratios: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # To the unprofiled job's.

    @property
    def tool(self) -> str:
        return self.name.partition("+")[0]

    def connect(self) -> Connection:
        self.server.settimeout(1)
        while self.process.poll() is None:
            with suppress(TimeoutError):
                self.line = Connection(self.server.accept()[0].detach())
                return self.line
        self.fail("did not start")

    def take_turn(self, stage: str) -> None:
        assert self.line is not None
        try:
            self.line.send(None)
            self.turns.setdefault(stage, []).append(self.line.recv())
        except (EOFError, OSError):
            self.fail("ended early")

    def release(self) -> None:
        assert self.line is not None
        self.line.close()

    def check_ending(self) -> None:
        status = self.process.wait(120)
        summaries = [json.loads(file.read_text()) for file in self.folder.glob("stepsight-out/*/summary.json")]
        if status or [each["source"]["tool"] for each in summaries] != [self.tool] * (self.tool in OWN):
            self.fail("failed")

    def fail(self, how: str) -> NoReturn:
        sys.exit(f"{self.name} {how}:\n{(self.folder / 'output').read_text()}")


def stride(tool: str) -> int:
    """The peers' figures are large and need less precision, so they sit out three rounds in four."""
    return 4 if tool in PEERS else 1


def launch(name: str, model: str, turns: int, stack: ExitStack) -> Job:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    tool, *variables = name.split("+")
    env = os.environ | dict(variable.split("=", 1) for variable in variables)
    command = [sys.executable, str(HERE / "overhead_job.py"), model, tool, str(math.ceil(turns / stride(tool)))]
    if tool == "nsys":
        (shim := folder / "nsys").write_text(NSYS_SHIM.format(find_tool("nsys")))
        shim.chmod(0o755)
        env["STEPSIGHT_NSYS"], command = str(shim), [sys.executable, "-m", "stepsight", "run", "--", *command]
    elif tool == "plain-nsys":
        command = [
            find_tool("nsys"),
            "profile",
            f"--command-file={HERE.parent}/integrations/nsys/window.args",
            *command,
        ]
    server = stack.enter_context(socket.create_server(str(folder / "turns"), family=socket.AF_UNIX))
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    stack.callback(process.terminate)
    return Job(name, folder, process, server)


def one_round(unprofiled: Job, others: list[Job], stage: str, dice: random.Random) -> None:
    order = dice.sample(others, len(others))
    order.insert(len(order) // 2, unprofiled)
    for job in order:
        job.take_turn(stage)
    for job in others:
        job.ratios[stage].append(job.turns[stage][-1][0] / unprofiled.turns[stage][-1][0])


def measure(names: list[str], copies: int, model: str, turns: int) -> list[Job]:
    dice = random.Random(0)
    with ExitStack() as stack:
        sets = [[launch(name, model, turns, stack) for name in ("off", *names)] for _ in range(copies)]
        jobs = list(itertools.chain(*sets))
        for job in jobs:
            stack.enter_context(job.connect())
        for stage in ("bare", "before", "window", "after"):
            present = [[job for job in each if stage != "bare" or job.tool not in NEVER_BARE] for each in sets]
            for job in itertools.chain(*present):
                job.take_turn("window" if stage == "window" else "warm-up")
            if stage == "window":
                time.sleep(SETTLE_S)
                continue
            for turn, (unprofiled, *others) in itertools.product(range(turns), present):
                one_round(unprofiled, [job for job in others if not turn % stride(job.tool)], stage, dice)
        for job in jobs:
            job.release()
        for job in jobs:
            job.check_ending()
    return jobs


def pace(job: Job, stage: str) -> float:
    """The geometric mean, without the outermost twentieth on each side."""
    ratios = sorted(job.ratios.get(stage, [1]))
    cut = math.ceil(len(ratios) / 20) * (len(ratios) > 2)
    return statistics.geometric_mean(ratios[cut : len(ratios) - cut])


def figures(job: Job) -> dict[str, float]:
    (steps,) = job.turns["window"]
    lead, inside, tail = steps[: LEAD - 1], steps[LEAD + 1 : LEAD + COUNT - 1], steps[LEAD + COUNT :]
    lead_ms, inside_ms, tail_ms = map(statistics.median, (lead, inside, tail))
    usual = [lead_ms] + [inside_ms] * COUNT + [tail_ms] * len(tail)
    bare = pace(job, "bare")
    return {
        "before": 100 * (pace(job, "before") / bare - 1),
        "inside": 100 * (statistics.mean(inside) / lead_ms - 1),
        "whole": sum(ms - lead_ms for ms in steps[LEAD - 1 : LEAD + COUNT + 2]),
        "after": 100 * (pace(job, "after") / bare - 1),
        "stall": sum(ms - each for ms, each in zip(steps[LEAD - 1 :], usual, strict=True) if ms > 2 * each),
    }


def interval(values: list[float], unit: str) -> str:
    error = critical_t(len(values) - 1, 0.05) * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):+.2f} ± {error:.2f}{unit}"


def show(model: str, jobs: list[Job]) -> None:
    unprofiled = [job for job in jobs if job.name == "off"]
    step_ms = statistics.median(ms for job in unprofiled for turn in job.turns["before"] for ms in turn)
    print(f"{model}: {step_ms:.2f} ms a step unprofiled")
    for name in dict.fromkeys(job.name for job in jobs if job.name != "off"):
        rows = [figures(job) for job in jobs if job.name == name]
        shown = [
            f"{key} {interval([row[key] for row in rows], ' ms' if key in ('whole', 'stall') else '%')}"
            for key in rows[0]
        ]
        print(f"  {name}: {', '.join(shown)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--turns", type=int, help="of each job, in each stage")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--tools", default=",".join(OWN + PEERS))
    parser.add_argument("--save", type=Path, help="add every step's time to this file, as lines of JSON")
    args = parser.parse_args()
    for model in args.models.split(","):
        jobs = measure(args.tools.split(","), args.copies, model, args.turns or MODELS[model].turns)
        if args.save:
            with args.save.open("a") as file:
                file.writelines(json.dumps({"model": model, "name": job.name, **job.turns}) + "\n" for job in jobs)
        show(model, jobs)


if __name__ == "__main__":
    main()
