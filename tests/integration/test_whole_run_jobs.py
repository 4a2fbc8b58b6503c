"""Where the wall clock went, in real jobs. A busy machine adds stalls of its own, so the planted ones are looked up."""

import gc
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from jobs import planted_stalls as planted
from msgspec.structs import asdict
from support import JOBS, PYTHON, planted_line, run, script, wait_for

import stepsight
from stepsight.summary.run import Run

JOB = JOBS / "planted_stalls.py"


def runs():
    return [Run.load(file) for file in sorted(Path("stepsight-out").glob("run-*.json"))]


@pytest.mark.parametrize("front_end", ["loop", "lightning"])
def test_planted_stalls_are_named_with_their_steps_and_the_parts_add_up(front_end):
    done = run(PYTHON, JOB, front_end)
    (whole,) = runs()
    found = {(stall.step, stall.part): stall for stall in whole.stalls}
    sleep = found[planted.SLEEP, "steps"]
    assert (sleep.cause, sleep.ms >= 2000) == (f"{planted_line(JOB, 'sleep')}work", True)
    for step, part, least_s in (
        (planted.CHECKPOINT, "checkpoint", 0.7),
        (planted.COLLECTION, "gc", 0.6),
        (planted.FETCH, "data", 0.7),
        (planted.COMPILATION, "compile", 0.4),
    ):
        assert part in found[step, part].cause
        assert least_s <= found[step, part].ms / 1e3 <= getattr(whole.time, part) + 0.001
    assert (whole.steps, whole.finished, whole.time.validation >= 0.5) == (planted.STEPS, True, True)
    assert sum(asdict(whole.time).values()) == pytest.approx(json.loads(done.stdout), rel=0.02)
    assert f"Stall at step {planted.SLEEP}: 2." in done.stderr
    assert str(JOBS) not in whole.to_json()


def test_a_job_that_hangs_and_is_killed_leaves_a_file_that_says_where_it_stood():
    job = script("""
        import time, stepsight
        with stepsight.Profiler(skip=None) as profiler:
            for step in profiler.steps(range(100)):
                time.sleep(3600 if step == 50 else 0.001)
    """)
    with subprocess.Popen([PYTHON, job]) as process:
        try:
            wait_for(lambda: any(each.line for each in runs()))
        finally:
            process.kill()
    (whole,) = runs()
    assert (whole.finished, whole.steps, whole.line) == (False, 50, "job.py:5 in <module>")
    assert (whole.stalls[0].step, whole.stalls[0].cause) == (50, whole.line)


def test_a_leak_and_a_drift_are_noted():
    job = script("""
        import time, stepsight
        kept = []
        with stepsight.Profiler(skip=None) as profiler:
            for step in profiler.steps(range(200)):
                kept.append(b"x" * 2**20)
                time.sleep(0.005 + step * 0.00025)
    """)
    said = run(PYTHON, job).stderr
    assert {trend.name for trend in runs()[0].trends} == {"step_ms", "cpu_memory_bytes"}
    assert ("step time is growing" in said, "memory use is growing" in said) == (True, True)


class SlowPath:
    def __init__(self, name):
        self.name = name

    def __fspath__(self):
        time.sleep(0.3)
        return self.name


def test_other_ways_to_save_are_checkpoints_and_another_threads_work_counts_only_if_it_stops_the_job(monkeypatch):
    def slowly(*args, **kwargs):
        time.sleep(0.3)

    def on_a_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    monkeypatch.setattr(safetensors.torch, "serialize_file", slowly)
    state, annotated = {"weight": torch.ones(2)}, stepsight.annotate("checkpoint")(slowly)
    planted_at = {
        10: lambda: safetensors.torch.save_file(state, "saved"),
        20: lambda: torch.distributed.checkpoint.save(state, checkpoint_id=SlowPath("shards"), no_dist=True),
        30: annotated,
        40: lambda: on_a_thread(annotated),
        50: lambda: on_a_thread(lambda: (planted.SlowToFree() and None, gc.collect())),
    }
    with stepsight.Profiler(skip=None) as profiler:
        for step in range(60):
            with profiler.step():
                pass
            planted_at.get(step, int)()
    found = {(stall.step, stall.part) for stall in runs()[0].stalls}
    assert {step for step, part in found if part == "checkpoint"} == {10, 20, 30}
    assert (50, "gc") in found


def test_ctrl_c_during_a_collection_still_ends_the_job():
    """The finalizer is built in, so the first Python code after the signal would be a callback's."""
    job = script("""
        import ctypes, functools, gc, signal, stepsight
        class Interrupts:
            __del__ = staticmethod(functools.partial(getattr(ctypes.PyDLL(None), "raise"), int(signal.SIGINT)))
        with stepsight.Profiler(skip=None) as profiler:
            for step in profiler.steps(range(5)):
                if step == 3:
                    cycle = Interrupts()
                    cycle.own = cycle
                    del cycle
                    gc.collect()
    """)
    run(PYTHON, job, status=-signal.SIGINT)
    assert [(each.steps, each.error) for each in runs()] == [(4, "KeyboardInterrupt")]


def test_each_run_has_a_file_of_its_own_and_leaves_nothing_on_in_its_process_or_a_child():
    callbacks, threads, profiler = list(gc.callbacks), set(threading.enumerate()), stepsight.Profiler(skip=None)
    for count in (3, 5):
        with profiler:
            for _ in profiler.steps(range(count)):
                if not (child := os.fork()):
                    os._exit(len(gc.callbacks) > len(callbacks))
                assert os.waitpid(child, 0)[1] == 0
    assert [each.steps for each in runs()] == [3, 5]
    assert gc.callbacks == callbacks
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("stepsight-run")]


def test_a_folder_that_cannot_be_written_costs_only_the_file(capsys):
    Path("file").touch()
    with stepsight.Profiler(skip=None, out_dir="file/out") as profiler:
        list(profiler.steps(range(3)))
    said = capsys.readouterr().err
    assert ("3 steps in" in said, said.count("could not be saved")) == (True, 1)
