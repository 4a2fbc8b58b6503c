"""The line of Python behind an idle GPU. The samples are real, and the GPU's work is written in around them."""

import importlib
import json
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import pytest
from jobs import tiny, tiny_transformers
from support import wait_for
from traces import GEMM, READ, analyse, blocking_copy, kernel, own, steps
from transformers import TrainerCallback

from stepsight import Profiler, huggingface, lightning, markers, profiled
from stepsight.capture.line_sampler import LineSampler
from stepsight.report.terminal import render_text
from stepsight.system.wakeups import StopEvent, urgent_tasks

NUMBERS = random.Random(0).choices(range(10**9), k=200_000)


def first_line(function):
    code = function.__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno + 1} in {code.co_name}"


def loops():
    return sum([number % 7 for _ in range(8) for number in NUMBERS])


def sorts():
    ordered = sorted(NUMBERS * 2)
    time.sleep(0.001)
    return ordered


def dumps():
    json.dumps([NUMBERS] * 6)
    time.sleep(0.001)


def backtracks():
    re.match("(a+)+b", "a" * 21)
    time.sleep(0.001)


def sampled(function):
    """Each line's milliseconds."""
    times = {}
    sampler = LineSampler(lambda line, late_ns: times.update({line: times.get(line, 0) + 2 + late_ns / 1e6}))
    function()
    sampler.stop()
    return times


def with_a_brief_kernel_in_each_step():
    """The finding for the window that was just recorded, had it launched a kernel at each end of each step."""
    (file,) = Path("stepsight-out").glob("**/capture.pt.trace.json")
    trace = json.loads(file.read_text())
    events = trace.pop("traceEvents")
    for step in [each for each in events if each.get("name", "").startswith(markers.to_label("step") + "#")]:
        for at in (step["ts"] / 1e3 + 0.001, (step["ts"] + step["dur"]) / 1e3 - 0.02):
            events += kernel(at, at, at + 0.01)
    summary = analyse(events, top=trace)
    return next(finding for finding in summary.findings if finding.id == "launch-bound")


def sample(line, taken, late_ms=0):
    return own(f"{markers.LINE} {line}", taken, number=int(late_ms * 1e6))


@pytest.mark.parametrize("function", [loops, sorts, dumps, backtracks])
def test_the_time_goes_to_the_line_that_takes_it_even_if_that_holds_the_gil(function):
    times = sampled(function)
    assert max(times, key=times.get) == first_line(function)


def test_a_late_sample_is_taken_once_by_whichever_of_stepsights_threads_wakes_first():
    """Any of these could otherwise hand the GIL back to the job before the sampler has had it."""
    stopping, late = StopEvent(), []

    def poll():
        while not stopping.wait(0.01):
            pass

    def on_line(line, late_ns):
        if line == first_line(sorts) and late_ns > 20e6:
            late.append(threading.current_thread().name)

    with ThreadPoolExecutor(thread_name_prefix="poller") as pool:
        for _ in range(4):
            pool.submit(poll)
        sampler = LineSampler(on_line)
        for _ in range(15):
            sorts()
        sampler.stop()
        stopping.set()
    assert 13 <= len(late) <= 17  # A busy machine can make any sample late.
    assert any(name.startswith("poller") for name in late)
    assert not urgent_tasks


def test_work_that_only_one_timed_step_does_is_named():
    with Profiler(skip=1, count=5, trackers=[]) as profiler:
        for step in profiler.steps(range(8)):
            if step == 3:
                backtracks()
    finding = with_a_brief_kernel_in_each_step()
    assert finding.evidence["line"] == first_line(backtracks)
    assert "in 1 of the 5 steps" in finding.message
    assert "annotate" not in finding.fix


def installed(name, source, monkeypatch):
    folder = Path("site-packages").absolute()
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name)


def test_an_installed_job_is_named_before_the_library_that_it_calls(monkeypatch):
    installed("library", "import time\ndef rest():\n    time.sleep(0.1)", monkeypatch)
    source = """
import library
def log():
    library.rest()
def main(Sampler, on_line):
    sampler = Sampler(on_line)
    log()
    sampler.stop()
"""
    seen = []
    installed("job", source, monkeypatch).main(LineSampler, lambda line, late_ns: seen.append(line))
    assert max(seen, key=seen.count) == "job.py:4 in log, through library.py:3 in rest"


def test_an_installed_lightning_callback_is_named(monkeypatch):
    installed("library", "import time\ndef rest():\n    time.sleep(0.1)", monkeypatch)
    source = """
import library, lightning
class Slow(lightning.Callback):
    def on_train_batch_end(self, *args):
        library.rest()
"""
    slow = installed("plugin", source, monkeypatch).Slow()
    tiny.trainer(pl, slow, lightning.StepsightCallback(skip=1, count=2)).fit(tiny.model_class(pl)(), tiny.loader(4))
    assert with_a_brief_kernel_in_each_step().evidence["line"] == "plugin.py:5 in on_train_batch_end"


def test_a_transformers_callback_that_runs_between_steps_is_named():
    class Slow(TrainerCallback):
        def on_log(self, *args, **kwargs):
            time.sleep(0.1)

    callback = huggingface.StepsightCallback(skip=1, count=3)
    tiny_transformers.trainer(Slow(), callback, max_steps=5, logging_steps=1).train()
    assert with_a_brief_kernel_in_each_step().evidence["line"] == first_line(Slow.on_log)


def test_slow_code_after_a_synchronization_is_named_and_shown_in_the_terminal():
    line = "a_long_name_for_the_module.py:1234 in a_long_name_for_the_function, through another.py:56 in its_function"

    def body(t):
        work = [kernel(t, t, t + 50, GEMM), blocking_copy(t, t + 50, t + 50, READ, 4)]
        return [*work, sample("train.py:9 in step", t + 2), sample(line, t + 79.9, late_ms=29)]

    summary = steps(80, body)
    finding = next(each for each in summary.findings if each.id == "launch-bound")
    assert summary.per_step(finding.lost_ms) == pytest.approx(30, abs=0.5)
    assert summary.attainable_step_ms == pytest.approx(50, abs=0.5)
    assert f"at `{line}`" in finding.message
    summary.findings = [each for each in summary.findings if each is not finding] * 4 + [finding]
    assert line in render_text(summary)


def test_a_hold_of_the_gil_that_began_while_the_gpu_was_busy_counts_for_its_gap():
    def body(t):
        return [kernel(t, t, t + 20, GEMM), sample("a.py:1 in slow", t + 56, late_ms=50), sample("a.py:9 in f", t + 58)]

    (finding,) = steps(60, body).findings
    assert finding.evidence["line"] == "a.py:1 in slow"


@pytest.mark.parametrize(("gap_ms", "share"), [(90, 37), (300, 67)])
def test_a_rare_gap_that_the_baseline_missed_counts_over_all_the_steps_that_were_timed(gap_ms, share):
    events = [own(markers.window_mark(baseline_ms=10, baseline_blocks_ms=",".join(["10"] * 10)), -1)]
    for number, start in enumerate([0, 10, 20, 30 + gap_ms, 40 + gap_ms]):
        events += [own("step", start, start + 10 + gap_ms * (number == 2), number)]
        events += [kernel(start, start, start + 10, GEMM)]
    summary = analyse(*events, sample("a.py:1 in log", 29.9 + gap_ms, late_ms=gap_ms))
    (finding,) = summary.findings
    assert finding.evidence["line"] == "a.py:1 in log"
    assert summary.per_step(finding.lost_ms) == pytest.approx(gap_ms / 15, rel=0.02)
    assert (finding.lost_pct, summary.attainable_step_ms) == pytest.approx((share, 10), abs=0.6)
    assert f"{finding.lost_pct:.0f}% of the mean step" in render_text(summary)
    assert "leaves out profiler overhead" not in finding.message


def test_a_hold_too_brief_to_stop_is_not_blamed_on_the_next_line():
    def body(t):
        return [kernel(t, t, t + 4, GEMM), sample(f"{markers.BEFORE_LINE}a.py:9 in f", t + 7.9, late_ms=3)]

    (finding,) = steps(8, body).findings
    assert "just before `a.py:9 in f`" in finding.message
    assert finding.evidence["line"] == "just before a.py:9 in f"


@pytest.mark.parametrize("prefix", ["", markers.BEFORE_LINE])
@pytest.mark.parametrize("line", ["precision.py:123 in optimizer_step", "accelerator.py:2861 in backward"])
def test_a_frameworks_own_calls_of_autograd_and_the_optimizer_are_never_the_slow_line(prefix, line):
    def body(t):
        return [kernel(t, t, t + 4, GEMM), sample(prefix + line, t + 7.9, late_ms=3)]

    (finding,) = steps(8, body).findings
    assert "line" not in finding.evidence
    assert "Take that work out of the step" not in finding.fix


def test_a_servers_handler_is_sampled():
    decorator = profiled(skip=1, count=3, trackers=[])

    @decorator
    def handle():
        time.sleep(0.02)

    wait_for(lambda: handle() or decorator.summaries)
    decorator.close()
    (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
    assert markers.to_label(f"{markers.LINE} test_lines.py:") in file.read_text()
