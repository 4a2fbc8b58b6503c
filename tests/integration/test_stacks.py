"""Looking at the job's stack from another thread, while the job runs."""

import gc

import pytest
from support import PYTHON, run, script

from stepsight.system.stacks import innermost_frames

# Each collection on stepsight's threads lets the job run, as a finalizer or a callback of the job's would.
JOB = """
    import gc, threading, time
    import stepsight

    def nest(depth):
        return nest(depth - 1) if depth else time.sleep(0)

    def nest_wide(a, b, c, depth):
        return nest_wide(depth, depth, depth, depth - 1) if depth else time.sleep(0)

    job = threading.get_ident()
    with stepsight.Profiler(skip=1, count=2) as profiler:
        for _ in profiler.steps(range(4)):
            gc.callbacks.append(lambda *_: threading.get_ident() != job and time.sleep(1e-4))
            gc.set_threshold(2)
            for _ in range(4000):
                nest(30)
                nest_wide(1, 2, 3, 20)
            gc.callbacks.pop()
            gc.set_threshold(700)
    print(gc.isenabled(), gc.get_threshold()[0])
"""


def test_a_collection_in_the_middle_of_a_look_does_no_harm():
    done = run(PYTHON, script(JOB))
    assert done.stdout == "True 700\n"
    assert "stepsight: warning" not in done.stderr


@pytest.fixture
def threshold():
    """The collector's first threshold. Its settings are put back afterwards."""
    usual = gc.get_threshold()
    yield usual[0]
    gc.set_threshold(*usual)
    gc.enable()


def test_a_job_that_turns_the_collector_off_during_a_look_keeps_it_off(threshold):
    with innermost_frames():
        was_enabled = gc.isenabled()
        gc.disable()
    assert (was_enabled, gc.isenabled(), gc.get_threshold()[0]) == (True, False, threshold)


@pytest.mark.parametrize("chosen", [0, 50_000])
def test_a_threshold_that_the_job_sets_during_a_look_stays(threshold, chosen):
    with innermost_frames():
        gc.set_threshold(chosen)
    assert gc.get_threshold()[0] == chosen


@pytest.mark.parametrize("chosen", [0, 2**31 - 1])
def test_a_look_starts_no_collections_where_the_jobs_threshold_has_stopped_them(threshold, chosen):
    gc.set_threshold(chosen)
    before = gc.get_stats()
    with innermost_frames():
        _ = [[] for _ in range(200_000)]
    assert (gc.get_stats(), gc.get_threshold()[0]) == (before, chosen)
