"""Runs every variant of the models. They warm up and compile side by side, and are then timed one at a time."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.models.catalog import MODELS
from benchmarks.models.choices import Choices
from benchmarks.models.score import TIMES_FILE
from benchmarks.models.worker import work

# GPU memory sets these limits: a model's activations are alive while its backward pass compiles.
COMPILATIONS_AT_ONCE = 14
EAGER_WARM_UPS_AT_ONCE = 3
VARIANT_LIMIT_S = 45
ENDING_LIMIT_S = 30
_STARTED = time.monotonic()


class Worker:
    """The parent's handle on one process of `worker.work`. One that fails or is late is killed."""

    def __init__(self, model: str, variants: dict[str, Choices], out: Path) -> None:
        self.model, self.variants = model, variants
        self.compiles = any(choices.compiled for choices in variants.values())
        self.device: str | None = None
        self._failure: str | None = None
        (out / model).mkdir(exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, model, variants, out / model))
        self.process.start()
        theirs.close()

    def warm_up(self, deadline: float) -> None:
        self.proceed()
        self.device = self._receive(deadline - time.monotonic(), "warming up")
        say(f"{self.model}, {', '.join(self.variants)}: {self._failure or 'warm'}")

    def take_turn(self) -> Iterator[tuple[str, dict[str, Any]]]:
        self.proceed()
        waiting = list(self.variants)
        while waiting and (answer := self._receive(VARIANT_LIMIT_S, "being timed")):
            if answer[0] in waiting:
                waiting.remove(answer[0])
                yield answer
        for variant in waiting:
            yield variant, {"error": self._failure}

    def proceed(self) -> None:
        with suppress(OSError):  # It has ended, which `_receive` reports.
            self._pipe.send(None)

    def _receive(self, limit_s: float, doing: str) -> Any:
        if self._failure is None:
            try:
                if self._pipe.poll(max(limit_s, 0)):
                    return self._pipe.recv()
                self._failure = f"it ran out of time while {doing}"
            except (EOFError, OSError):
                self._failure = f"its process ended while {doing}"
            self.process.kill()
        return None


def measure(models: list[str], out: Path, tiny: bool, warm_up_limit_s: float) -> None:
    """Leaves the times in `out`, and each model's window and logs in a folder there."""
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    out.mkdir(parents=True, exist_ok=True)
    workers = [Worker(model, group, out) for model in models for group in _groups(model, tiny)]
    try:
        _warm_up(workers, time.monotonic() + warm_up_limit_s)
        device = next((worker.device for worker in workers if worker.device), "no device")
        times: dict[str, Any] = {"device": device, "models": {model: {} for model in models}}
        for worker in workers:
            for variant, result in worker.take_turn():
                say(f"{worker.model}, {variant}: {result}")
                times["models"][worker.model][variant] = result
                (out / TIMES_FILE).write_text(json.dumps(times, indent=1))
        for worker in workers:
            worker.proceed()
        deadline = time.monotonic() + ENDING_LIMIT_S
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.process.kill()


def _groups(model: str, tiny: bool) -> list[dict[str, Choices]]:
    """The variants of each process: the eager ones share one, and each compiled one has its own."""
    variants = {name: replace(choices, tiny=tiny) for name, choices in MODELS[model].variants().items()}
    eager = {name: choices for name, choices in variants.items() if not choices.compiled}
    compiled = [{name: choices} for name, choices in variants.items() if choices.compiled]
    return [eager, *compiled] if eager else compiled


def _warm_up(workers: list[Worker], deadline: float) -> None:
    with ThreadPoolExecutor(EAGER_WARM_UPS_AT_ONCE) as eager, ThreadPoolExecutor(COMPILATIONS_AT_ONCE) as compiling:
        for worker in workers:
            (compiling if worker.compiles else eager).submit(worker.warm_up, deadline)


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:4.0f} s  {text}", file=sys.stderr, flush=True)
