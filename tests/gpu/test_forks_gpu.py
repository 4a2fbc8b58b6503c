"""Forks in a job that uses a real GPU."""

import pytest
from support import PYTHON, STEPSIGHT, run, script, windows

from stepsight.capture.choose import NO_CUDA_YET
from stepsight.capture.torch.state import FORKED_IN_WINDOW


def test_under_nsys_a_forked_worker_gets_its_kernels_from_torch(nsys):
    job = """
        import multiprocessing, sys, torch, stepsight

        def work():
            x = torch.ones(8, device="cuda")
            with stepsight.Profiler(skip=2, count=3, every=6) as profiler:
                for _ in profiler.steps(range(12)):
                    x.add_(1)

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    """
    run(*STEPSIGHT, "run", "--", PYTHON, script(job), timeout=120)
    assert [(each["source"]["tool"], each["gpu"]["kernel_count"]) for each in windows()] == [("torch", 3)] * 2


@pytest.mark.parametrize("step", [2, 5], ids=["inside the window", "after it"])
def test_a_child_stays_small_marks_steps_of_its_own_and_exits(step):
    job = f"""
        import os, sys, psutil, torch, stepsight

        def child():
            y, before = torch.ones(4), psutil.Process().memory_info().rss
            for _ in range(100_000):
                y + 1
            assert psutil.Process().memory_info().rss - before < 10 * 2**20
            with stepsight.Profiler(skip=1, count=2, out_dir="child") as own:
                list(own.steps(range(4)))
            sys.exit(3)

        x = torch.ones(8, device="cuda")
        with stepsight.Profiler(skip=1, count=3) as profiler:
            for index in profiler.steps(range(6)):
                x.add_(1)
                if index == {step}:
                    assert os.waitstatus_to_exitcode(os.waitpid(os.fork() or child(), 0)[1]) == 3
    """
    run(PYTHON, script(job), timeout=120)
    (parent,), (child,) = windows(), windows("child")
    assert (parent["gpu"]["kernel_count"], child["steps"]["count"]) == (3, 2)
    assert (FORKED_IN_WINDOW in child["notes"]) == (step == 2)


def test_a_window_before_cuda_has_started_leaves_it_to_forked_workers():
    job = """
        import multiprocessing, sys, torch, stepsight

        with stepsight.Profiler(skip=1, count=2) as profiler:
            list(profiler.steps(range(4)))
        worker = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(1, device="cuda").item())
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    """
    run(PYTHON, script(job), timeout=120)
    assert NO_CUDA_YET in windows()[0]["notes"]
