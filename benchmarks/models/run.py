"""One run of a job: its length, its step time, and its stepsight window if it has one."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.choices import Choices

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_STEPS = 5
ROUNDS = 3
STEPS_IN_A_ROUND = 5
TIMED_RUN_STEPS = WARM_UP_STEPS + ROUNDS * STEPS_IN_A_ROUND
RECORDED_RUN_STEPS = TIMED_RUN_STEPS + 8  # The window and its detail follow the timed rounds.


@dataclass
class Run:
    """A job takes `steps` steps, and calls `end_step` after each. The rounds are timed without waiting for the GPU.

    With an `out_dir` the job uses its stepsight front end, which starts to record only after the last round.
    """

    steps: int = TIMED_RUN_STEPS
    out_dir: Path | None = None
    after_last_step: Callable[[Run], None] | None = None
    _step_ends: list[Any] = field(default_factory=list)

    @property
    def stepsight_options(self) -> dict[str, Any]:
        return {"skip": TIMED_RUN_STEPS, "count": 5, "out_dir": self.out_dir, "trackers": []}

    def execute(self, job: Job, choices: Choices) -> None:
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high" if choices.tf32 else "highest")
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        job(choices, self)

    def end_step(self) -> None:
        if DEVICE == "cuda":
            self._step_ends.append(torch.cuda.Event(enable_timing=True))
            self._step_ends[-1].record()
        else:
            self._step_ends.append(time.perf_counter())
        if len(self._step_ends) == self.steps and self.after_last_step is not None:
            self.after_last_step(self)

    def rounds_ms(self) -> list[float]:
        """The mean step of each round."""
        ends = self._step_ends[WARM_UP_STEPS - 1 : TIMED_RUN_STEPS : STEPS_IN_A_ROUND]
        if DEVICE == "cuda":
            self._step_ends[-1].synchronize()
            spans_ms = [start.elapsed_time(end) for start, end in pairwise(ends)]
        else:
            spans_ms = [(end - start) * 1e3 for start, end in pairwise(ends)]
        return [round(span / STEPS_IN_A_ROUND, 3) for span in spans_ms]


Job = Callable[[Choices, Run], None]


def load_job(name: str) -> Job:
    """Only a process that runs a framework's job pays for importing it."""
    module, function = name.split(".")
    return getattr(import_module(f"benchmarks.models.jobs.{module}"), function)


def compile_backend(choices: Choices) -> str:
    """A tiny trial traces the model, and generates no kernels."""
    return "eager" if choices.tiny else "inductor"


def free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
