"""What a torch window leaves behind in the job. tests/gpu/test_detaching.py has the real CUPTI."""

import gc
import gzip
import threading
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import DATA, PYTHON, run, script, windows

from stepsight import Profiler
from stepsight.capture import device
from stepsight.capture.torch import cupti
from stepsight.session.window import Window


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv(cupti.VARIABLE, raising=False)
    monkeypatch.setattr(cupti.Cupti, "attached", False)
    monkeypatch.setattr(cupti.Cupti, "saw_graphs", False)


def detach_after(*calls, cuda="13.0", threads=()):
    """Why CUPTI stays after each window in which the job launches with one of these calls."""
    finalized, real = [], gzip.decompress((DATA / "gpt-bf16.pt.trace.json.gz").read_bytes())
    library = SimpleNamespace(cuptiActivityFlushAll=lambda flag: 0, cuptiFinalize=lambda: finalized.append(None))
    reasons = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cupti, "_library", lambda version, kind: library)
        patch.setattr(cupti, "call_alone", lambda call, prepare: list(threads) or call())
        for call in calls:
            Path("trace").write_bytes(real.replace(b"cudaLaunchKernel", call.encode(), 1))
            cupti.Cupti.attached = True
            reasons.append(cupti.detach(cuda, Path("trace")))
            assert cupti.Cupti.attached == (reasons[-1] is not None)
    assert len(finalized) == reasons.count(None)
    return reasons


def test_cupti_is_detached_after_each_window():
    assert detach_after("cudaLaunchKernel", "cudaLaunchKernel") == [None, None]


@pytest.mark.parametrize("call", ["cudaGraphLaunch", "cuGraphLaunch", "cudaStreamBeginCapture", "cuStreamEndCapture"])
def test_never_again_once_the_job_has_used_a_graph(call):
    assert detach_after("cudaLaunchKernel", call, "cudaLaunchKernel") == [None, *["the job uses CUDA graphs"] * 2]


@pytest.mark.parametrize(
    ("cuda", "detached"), [("", False), ("11.8", False), ("12.4", False), ("12.6", True), ("12.10", True)]
)
def test_only_with_a_cuda_that_can_attach_again(cuda, detached):
    assert (detach_after("cudaLaunchKernel", cuda=cuda) == [None]) == detached


def test_not_beside_a_thread_that_could_call_cuda():
    assert "(pt_nccl_watchdg)" in detach_after("cudaLaunchKernel", threads=["pt_nccl_watchdg"])[0]


def test_the_jobs_own_choice_is_left_alone(monkeypatch):
    monkeypatch.setenv(cupti.VARIABLE, "0")
    assert cupti.VARIABLE in detach_after("cudaLaunchKernel")[0]


def test_a_server_says_that_it_stays_attached_and_that_its_next_baseline_is_slowed():
    job = """
        import time, torch, stepsight
        from stepsight.capture.torch.cupti import Cupti

        Cupti.attached = True
        handler = stepsight.profiled(skip=6, count=2)(time.sleep)
        while not handler.summaries:
            handler(0.05)
    """
    run(PYTHON, script(job), timeout=120)
    notes = windows()[0]["notes"]
    assert {cupti.LINGERS, cupti.stays_attached_note("a server's threads can call CUDA at any time")} <= set(notes)


@pytest.mark.parametrize("ends", [True, False])
def test_a_teardown_is_given_its_cuda_call_and_waited_for_within_a_limit(monkeypatch, ends):
    called, threads = threading.Event(), set()
    monkeypatch.setenv(cupti.VARIABLE, "1")
    monkeypatch.setattr(cupti, "TEARDOWN_TIMEOUT_S", 60 if ends else 0.05)
    monkeypatch.setattr(cupti, "_native_threads", lambda: set() if ends and called.is_set() else set(threads))
    monkeypatch.setattr(device, "in_use", lambda: [0])
    monkeypatch.setattr(device, "on_job_gpu", nullcontext)
    monkeypatch.setattr(device, "capturing_graph", called.set)
    cupti.Cupti.attached = True
    with cupti.finishing_teardown():
        threads.add(1)
    assert called.is_set()
    assert cupti.Cupti.attached is not ends


@pytest.mark.parametrize("attached", [False, True])
def test_a_baseline_that_tracing_slowed_is_noted(attached):
    cupti.Cupti.attached = attached
    with Profiler(skip=4, count=2) as profiler:
        for _ in profiler.steps(range(6)):
            time.sleep(0.001)
    assert (cupti.LINGERS in windows()[0]["notes"]) is attached


def test_a_windows_events_are_freed_at_its_end_and_not_by_a_later_collection():
    gc.disable()
    try:
        with Profiler(skip=1, count=2) as profiler:
            for step in profiler.steps(range(4)):
                torch.ones(4).sum()
                if step == 1:
                    holder = weakref.ref(Window.active.backend._profile)
        assert holder() is None
    finally:
        gc.enable()
