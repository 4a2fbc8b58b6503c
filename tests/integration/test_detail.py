"""A window's two parts: timed steps with no operators, and then a detail step that has them."""

import json
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs.tiny import loader, model_class, trainer
from support import spans, windows

from stepsight import Profiler, annotate, markers
from stepsight.lightning import StepsightCallback

NO_DETAIL = "Operators and shapes were not recorded"


def trace():
    (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
    return json.loads(file.read_text())


def operators_by_step():
    """The operators in each step that has any."""
    events = [event for event in trace()["traceEvents"] if event.get("ph") == "X"]
    found = {}
    for step in (event for event in events if event["name"].startswith(markers.to_label("step") + "#")):
        inside = [e for e in events if e["cat"] == "cpu_op" and step["ts"] <= e["ts"] <= step["ts"] + step["dur"]]
        if inside:
            found[markers.from_label(step["name"])[1]] = inside
    return found


def names(operators):
    return {operator["name"] for operator in operators}


def test_only_the_step_after_the_timed_ones_has_operators_and_shapes():
    weights = torch.ones(3, 7, requires_grad=True)

    def pause_here():
        time.sleep(0.05)

    with Profiler(skip=2, count=3) as profiler:
        for _ in profiler.steps(range(9)):
            with annotate("work"):
                (torch.ones(2, 3) @ weights).sum().backward()
            pause_here()
    ((number, operators),) = operators_by_step().items()
    assert number == 5
    assert "MmBackward0" in names(operators)
    assert [[2, 3], [3, 7]] in [each["args"]["Input Dims"] for each in operators if each["name"] == "aten::mm"]
    assert (
        f"test_detail.py:{pause_here.__code__.co_firstlineno + 1} in pause_here" in trace()["stepsightSites"]["lines"]
    )
    assert spans() == [(2, 3)]
    assert NO_DETAIL not in str(windows()[0]["notes"])


def test_the_details_own_time_counts_for_nothing():
    with Profiler(skip=2, count=2) as profiler:
        for step in profiler.steps(range(6)):
            with annotate("slow" if step == 4 else "usual"):
                time.sleep(2 if step == 4 else 0.001)
    (summary,) = profiler.summaries
    assert set(summary.phases) == {"data", "usual"}
    assert summary.window_ms < 1000


@pytest.mark.parametrize(("steps", "every", "why"), [(5, None, "the run ended"), (7, 3, "the next window began")])
def test_a_window_with_no_step_to_spare_says_so(steps, every, why):
    with Profiler(skip=2, count=3, every=every) as profiler:
        for _ in profiler.steps(range(steps)):
            torch.ones(2).sum()
    assert spans()[0] == (2, 3)
    assert f"{NO_DETAIL}: {why}." in windows()[0]["notes"]


def test_the_detail_waits_for_the_next_epoch_and_leaves_out_what_lies_between():
    with Profiler(skip=1, count=2) as profiler:
        for _ in range(2):
            for _ in profiler.steps(batch for batch in range(3)):
                torch.ones(2).sum()
            torch.ones(2).cumsum(0)
    assert list(operators_by_step()) == [3]
    assert "aten::cumsum" not in names(trace()["traceEvents"])


def test_with_gradient_accumulation_the_detail_has_one_batch_and_an_optimizer_step():
    fit = trainer(pl, StepsightCallback(skip=2, count=3), accumulate_grad_batches=4).fit
    fit(model_class(pl)(), loader(12))
    found = operators_by_step()
    assert list(found) == [5, 7]
    assert "AddmmBackward0" in names(found[5])
    assert "aten::add_" in names(found[7])
    assert not names(found[7]) & {"aten::addmm", "AddmmBackward0"}


def test_a_loop_on_another_thread_has_a_detail_where_its_steps_are_short():
    def train():
        with Profiler(skip=1, count=1) as profiler:
            for _ in profiler.steps(range(4)):
                torch.ones(2).sum()

    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert list(operators_by_step()) == [2]


@pytest.mark.parametrize("step", [1, 3], ids=["in a timed step", "in the detail"])
def test_the_jobs_own_profiler_sees_its_operators(step):
    with Profiler(skip=1, count=2) as profiler:
        for number in profiler.steps(range(5)):
            if number == step:
                with torch.profiler.profile() as own:
                    torch.ones(2).cumsum(0)
    assert [row.count for row in own.key_averages() if row.key == "aten::cumsum"] == [1]


@pytest.mark.parametrize("max_memory_gb", [1, 0.002], ids=["whole", "cut"])
def test_a_window_compiles_nothing(max_memory_gb):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)

        def run(*args):
            time.sleep(0.05)  # For the budget to interrupt.
            return graph(*args)

        return run

    torch.compiler.reset()
    model = torch.compile(lambda x: torch.vmap(torch.sin)(x) + 1, backend=backend, fullgraph=True)
    with Profiler(skip=2, count=2, max_memory_gb=max_memory_gb) as profiler:
        for step in profiler.steps(range(6)):
            for _ in range(500):
                torch.ones(2).sum()
            model(torch.ones(2, 2))
            if step == 0:
                frames = torch._dynamo.utils.counters["frames"]["total"]
    assert (len(graphs), torch._dynamo.utils.counters["frames"]["total"]) == (1, frames)
    assert ("only a part of a step" in str(windows()[0]["notes"])) == (max_memory_gb < 1)
