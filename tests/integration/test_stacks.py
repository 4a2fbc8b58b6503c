"""Looking at the job's stack from another thread, while the job runs."""

from support import PYTHON, run, script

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
    print(gc.isenabled())
"""


def test_a_collection_in_the_middle_of_a_look_does_no_harm():
    done = run(PYTHON, script(JOB))
    assert done.stdout == "True\n"
    assert "stepsight: warning" not in done.stderr
