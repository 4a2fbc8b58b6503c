"""Following stepsight's advice alone makes a GPT-2 written out in fp32 about as fast as an expert's."""

from statistics import median

import pytest
import torch

from benchmarks.models.choices import FIXES, Choices
from benchmarks.models.jobs.language import gpt
from benchmarks.models.run import RECORDED_RUN_STEPS, Run, free_gpu_memory
from stepsight import summarize

WRITTEN_OUT = Choices()
EXPERTS = Choices(bf16=True, sdpa=True, padded_vocabulary=True, fused_optimizer=True, compiled=True)


@pytest.fixture(autouse=True)
def release_the_gpu():
    yield
    torch.compiler.reset()
    free_gpu_memory()


def step_ms(choices, run):
    run.execute(gpt, choices)
    free_gpu_memory()
    return median(run.rounds_ms())


def test_the_advice_ends_within_a_tenth_of_an_experts_step(tmp_path):
    choices, applied, dead_end = WRITTEN_OUT, [], None
    while dead_end is None:
        out_dir = tmp_path / f"round-{len(applied)}"
        reached_ms = step_ms(choices, Run(RECORDED_RUN_STEPS, out_dir))
        summary = summarize(out_dir)
        gains_ms = {each.id: round(each.lost_ms / summary.steps.count, 2) for each in summary.findings}
        print(f"after {applied}: {reached_ms:.2f} ms a step, and the predicted gains are {gains_ms}")
        if not summary.findings:
            break
        top = summary.findings[0]
        if top.id not in FIXES:
            dead_end = f"{top.id} has no known fix: {top.message} {top.fix}"
        elif choices.fixed(top.id) == choices:
            dead_end = f"{top.id} is offered though its fix is applied: {top.message} {top.fix}"
        else:
            choices = choices.fixed(top.id)
            applied.append(top.id)

    experts_ms = step_ms(EXPERTS, Run())
    print(f"the advice reached {reached_ms:.2f} ms a step, and the expert {experts_ms:.2f}")
    assert dead_end is None, dead_end
    assert reached_ms <= 1.1 * experts_ms
