"""A forked child is as if stepsight were absent, until it marks steps of its own."""

import pytest
from support import JOBS, PYTHON, STEPSIGHT, run, script, spans, windows

from stepsight.capture.external import FORKED_UNDER_NSYS

# Each runs `inside()` in the middle of a window of three steps or calls.
HEAD = """
import multiprocessing, os, signal, sys, time, psutil, torch, stepsight
from stepsight.session.window import Window

def forked(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child

def in_a_child(work):
    (child := forked(work)).join(120)
    assert child.exitcode == 0, child.exitcode
"""
FRONT_ENDS = {
    "loop": """
with stepsight.Profiler(skip=2, count=3) as profiler:
    for index in profiler.steps(range(7)):
        if index == 3:
            inside()
""",
    "server": """
handler = stepsight.profiled(skip=None, count=3, time_limit_s=300)(lambda work: work())
handler.arm()
while getattr(Window.active, "opened_at", None) is None or signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
    time.sleep(0.01)
for work in (int, inside, int):
    handler(work)
""",
}
each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)


def run_inside_a_window(front_end, body):
    done = run(PYTHON, script(HEAD + body + FRONT_ENDS[front_end]), timeout=300)
    assert [summary["steps"]["count"] for summary in windows()] == [3]
    assert "warning" not in done.stderr
    return done


@each_front_end
def test_a_child_records_nothing_and_keeps_no_hook(front_end):
    body = """
def child():
    x, before = torch.ones(4), psutil.Process().memory_info().rss
    for _ in range(100_000):
        with stepsight.annotate("augment"):
            x + 1
    assert psutil.Process().memory_info().rss - before < 10 * 2**20
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    assert not torch.autograd.profiler._is_profiler_enabled

def inside():
    in_a_child(child)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
"""
    run_inside_a_window(front_end, body)


@each_front_end
def test_terminate_ends_a_child_that_is_in_native_code_or_has_barely_started(front_end):
    body = """
def inside():
    for delay in [0.5] + [0] * 20:
        child = forked(lambda: sum(range(10**11)))
        time.sleep(delay)
        child.terminate()
        child.join(20)
        status = child.exitcode
        child.kill()
        assert status == -signal.SIGTERM
"""
    run_inside_a_window(front_end, body)


@each_front_end
def test_a_child_can_profile_itself(front_end):
    body = """
def with_torch():
    with torch.profiler.profile() as own:
        torch.ones(2).cumsum(0)
    assert [row.count for row in own.key_averages() if row.key == "aten::cumsum"] == [1]

def with_stepsight():
    with stepsight.Profiler(skip=1, count=2, out_dir="child") as own:
        list(own.steps(range(4)))

def inside():
    if "profiler" in globals() or torch.__version__ >= "2.12":  # Before that, a server's profiler is in the way.
        in_a_child(with_torch)
    in_a_child(with_stepsight)
"""
    run_inside_a_window(front_end, body)
    tool = "torch" if front_end == "loop" else "host"
    assert [(each["source"]["tool"], each["steps"]["count"]) for each in windows("child")] == [(tool, 2)]


@pytest.mark.parametrize("leaves", ["sys.exit(0)", "pass"], ids=["by an exit", "by finishing the loop"])
def test_a_child_that_leaves_through_the_parents_profiler_does_not_touch_its_window(leaves):
    body = f"""
def inside():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        {leaves}
"""
    assert run_inside_a_window("loop", body).stderr.count("Saved in") == 1


@pytest.mark.parametrize(
    "front_end", ["list(stepsight.Profiler(0, 1).steps(range(3)))", "handler(0.2); handler.close()"]
)
def test_a_child_that_is_forked_after_a_window_exits_with_its_status_and_output(front_end):
    job = f"""
        import atexit, ctypes, os, sys, time, torch, stepsight
        handler = stepsight.profiled(skip=0, count=1)(time.sleep)
        {front_end}
        time.sleep(0.5)
        if not (child := os.fork()):
            atexit.register(print, "from Python")
            ctypes.CDLL(None).puts(b"from C")
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    """
    printed = run(PYTHON, script(job), timeout=120, env={"PYTHONUNBUFFERED": ""}).stdout
    assert sorted(printed.splitlines()) == ["from C", "from Python"]


def test_a_loader_worker_that_is_forked_for_a_validation_does_not_grow():
    job = """
        import os, psutil, torch, lightning.pytorch as pl
        from stepsight.lightning import StepsightCallback
        from torch.utils.data import DataLoader

        class Augmented(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                x = torch.ones(4)
                for _ in range(10_000):
                    x + 1
                return psutil.Process().memory_info().rss >> 20

        class Model(pl.LightningModule):
            sizes = []

            def training_step(self, batch):
                return batch.sum().requires_grad_()

            def validation_step(self, batch):
                self.sizes.append(int(batch))

            def configure_optimizers(self):
                return torch.optim.SGD([torch.ones(1, requires_grad=True)], 0)

        quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
        trainer = pl.Trainer(max_epochs=1, callbacks=[StepsightCallback(skip=2, count=5)], **quiet)
        trainer.fit(Model(), DataLoader(torch.ones(4, 1)), DataLoader(Augmented(), num_workers=1))
        print(Model.sizes[-1] - Model.sizes[0])
    """
    assert int(run(PYTHON, script(job)).stdout.split()[-1]) < 10
    assert spans() == [(2, 2)]


@pytest.mark.parametrize("imports_first", [True, False], ids=["imported before the fork", "after it"])
def test_under_nsys_a_forked_worker_records_with_torch_and_says_why(nsys, imports_first):
    job = f"""
        import multiprocessing, sys
        if {imports_first}:
            from stepsight import Profiler

        def work():
            import stepsight, torch
            with stepsight.Profiler(skip=2, count=3) as profiler:
                list(profiler.steps(range(8)))

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    """
    said = run(*STEPSIGHT, "run", "--", PYTHON, script(job)).stderr
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["steps"]["count"]) == ("torch", 3)
    assert FORKED_UNDER_NSYS in summary["notes"]
    assert [line for line in said.splitlines() if "warning" in line] == [f"stepsight: warning: {FORKED_UNDER_NSYS}"]


def test_under_nsys_the_ranks_of_ddp_fork_are_merged(nsys):
    command = (PYTHON, JOBS / "tiny.py", "--strategy", "ddp_fork")
    run(*STEPSIGHT, "run", "--skip", 2, "--count", 3, "--ranks", "all", "--", *command)
    (summary,) = windows()
    assert (summary["source"]["tool"], [row["rank"] for row in summary["ranks"]["rows"]]) == ("torch", [0, 1])


def test_a_profiler_that_was_armed_before_its_first_step_records_in_a_child():
    job = """
        import os, sys, stepsight

        profiler = stepsight.Profiler(skip=None, count=2)
        profiler.arm()
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        with profiler:
            list(profiler.steps(range(4)))
    """
    run(PYTHON, script(job))
    assert [(each["steps"]["first"], each["steps"]["count"]) for each in windows()] == [(0, 2)]
