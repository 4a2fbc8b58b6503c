"""What real jobs record of the collector, the compiler and the GPU's clock."""

import gc
import re
import sys
import time
from pathlib import Path

import pynvml
import pytest
import torch
from support import JOBS, PYTHON, STEPSIGHT, planted_line, run, script, windows

import stepsight
from stepsight import markers
from stepsight.analysis.advice.pauses import collect_less
from stepsight.analysis.job import Job
from stepsight.capture.pauses.collector import CollectorWatch
from stepsight.live import clocks, nvml
from stepsight.live.gpus import Gpu

JOB = JOBS / "planted_pauses.py"


def findings(folder):
    (summary,) = windows(folder)
    return {each["id"]: each for each in summary["findings"]}


def test_planted_pauses_are_named_with_no_gpu():
    done = run(PYTHON, JOB, "collecting", "littering", "recompiling", "giving_up")
    (collecting,), (littering,), (recompiling,), (giving_up,) = (
        findings(case).values() for case in ("collecting", "littering", "recompiling", "giving_up")
    )
    assert collecting["evidence"]["line"] == f"{planted_line(JOB, 'collecting')}step"
    assert collecting["evidence"]["collections"] == 3
    assert collecting["evidence"]["line"] in done.stderr
    assert "gc.freeze()" in littering["fix"]
    assert littering["evidence"]["line"].startswith(planted_line(JOB, "littering"))

    assert recompiling["evidence"]["line"] == f"{planted_line(JOB, 'recompiling')}scale"
    assert (recompiling["evidence"]["recompilations"], recompiling["lost_ms"] > 0) == (3, True)
    assert recompiling["evidence"]["baseline_recompilations"] == len(
        windows("recompiling")[0]["steps"]["baseline_blocks_ms"]
    )
    assert "tensor x size mismatch at index 0" in recompiling["message"]

    assert giving_up["evidence"]["line"] == f"{planted_line(JOB, 'giving_up')}choose"
    assert (giving_up["evidence"]["graph_breaks"], giving_up["lost_ms"]) == (1, 0)
    assert not [file for file in Path("giving_up").rglob("*.*") if b"hunter2" in file.read_bytes()]


def test_a_collection_is_named_under_nsys_and_dynamo_stays_unloaded(nsys):
    job = """
        import gc, sys, torch, stepsight
        with stepsight.Profiler(skip=2, count=3, trackers=[]) as profiler:
            for _ in profiler.steps(range(7)):
                gc.collect()
        assert "torch._dynamo" not in sys.modules and not gc.callbacks
    """
    run(*STEPSIGHT, "run", "--", PYTHON, script(job))
    assert windows()[0]["source"]["tool"] == "nsys"
    evidence = findings("stepsight-out")["gc-pause"]["evidence"]
    assert (evidence["line"], evidence["collections"]) == ("job.py:5 in <module>", 3)


def test_a_servers_collection_is_named():
    job = """
        import gc, time, torch, stepsight
        from pathlib import Path

        @stepsight.profiled(skip=2, count=3, trackers=[])
        def handle():
            gc.collect()

        while not list(Path().glob("stepsight-out/*/summary.json")):
            handle()
            time.sleep(0.01)
    """
    run(PYTHON, script(job), timeout=120)
    assert findings("stepsight-out")["gc-pause"]["evidence"]["line"] == "job.py:7 in handle"


def test_a_window_adds_its_collector_callback_to_the_runs_only_in_the_timed_steps():
    before = len(gc.callbacks)
    with stepsight.Profiler(skip=2, count=2, trackers=[]) as profiler:
        assert [len(gc.callbacks) - before for _ in profiler.steps(range(6))] == [1, 1, 2, 2, 1, 1]
    assert len(gc.callbacks) == before


def test_collections_inside_compiled_code_compile_nothing_more():
    graphs, watch, thresholds = [], CollectorWatch(), gc.get_threshold()
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    compiled(x := torch.ones(2))
    watch.start()
    gc.set_threshold(1)
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(x)
        compiled(x)
    finally:
        gc.set_threshold(*thresholds)
        watch.stop()
    assert len(graphs) == 1
    assert any("explicit=False" in mark for mark in watch.marks(time.perf_counter_ns()))


def test_the_snippet_for_automatic_collections_runs_and_is_not_offered_twice():
    (snippet,) = re.findall(r"```python\n(.*)```", collect_less(Job()), re.DOTALL)
    threshold = run(sys.executable, "-c", snippet + "print(gc.get_threshold()[0])").stdout.strip()
    assert "```" not in collect_less(Job(recorded={"gc_threshold": threshold}))


@pytest.mark.parametrize("knows_power", [True, False])
def test_nvmls_readings_reach_the_capture(monkeypatch, knows_power):
    """This machine has no GPU, so NVML's answers are those of a hot card."""

    def power(card):
        if not knows_power:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 300_000

    answers = {
        "Init": lambda: None,
        "DeviceGetHandleByUUID": lambda label: label,
        "DeviceIsMigDeviceHandle": lambda card: False,
        "DeviceGetCurrentClocksThrottleReasons": lambda card: pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
        "DeviceGetClockInfo": lambda card, kind: 990,
        "DeviceGetMaxClockInfo": lambda card, kind: 1980,
        "DeviceGetClock": lambda card, kind, which: 1980,
        "DeviceGetPowerUsage": power,
        "DeviceGetEnforcedPowerLimit": lambda card: 500_000,
        "DeviceGetPowerManagementDefaultLimit": lambda card: 700_000,
    }
    for name, answer in answers.items():
        assert hasattr(pynvml, f"nvml{name}")
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(nvml, "load", lambda: pynvml)
    monkeypatch.setattr(clocks, "job_gpus", lambda: [Gpu("0a")])
    with stepsight.Profiler(skip=1, count=2, trackers=[], live_interval_s=None) as profiler:
        list(profiler.steps(range(4)))
    (trace,) = Path().glob("stepsight-out/*/*trace.json")
    (mark,) = re.findall(rf'{markers.CLOCKS} [^"]*', trace.read_text())
    read = markers.window_facts(mark)
    assert [set(markers.times(read[key])) for key in ("reasons", "mhz", "watts")] == [{32}, {990}, {300 * knows_power}]
    assert (read["max_mhz"], read["limit_w"], read["default_limit_w"]) == ("1980", "500", "700")


@pytest.mark.parametrize(("name", "ending"), [("SIGINT", "KeyboardInterrupt"), ("SIGUSR1", "SystemExit")])
def test_a_signal_that_comes_during_a_collection_is_not_lost(name, ending):
    job = f"""
        import _thread, functools, gc, signal, sys, time, stepsight

        signal.signal(signal.SIGUSR1, lambda *_: sys.exit())

        class Cycle:
            __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.{name}))  # Runs no Python.

        try:
            with stepsight.Profiler(skip=1, count=2, trackers=[]) as profiler:
                for step in profiler.steps(range(5)):
                    if step == 1:
                        cycle = Cycle()
                        cycle.itself = cycle
                        del cycle
                        gc.collect()
                        for _ in range(1000):
                            time.sleep(0.01)
        except BaseException as error:
            print(type(error).__name__, step, sys.unraisablehook is sys.__unraisablehook__)
    """
    done = run(PYTHON, script(job))
    assert done.stdout.split() == [ending, "1", "True"]
    assert "Exception ignored" not in done.stderr
