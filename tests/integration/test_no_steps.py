"""A job in which no step is seen says so, once, with the true cause."""

import os
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from support import PYTHON, STEPSIGHT, run, script, wait_for

TORCH = (*STEPSIGHT, "run", "--tool", "torch", "--live-interval-s", "0", "--")
HURRIED = "import stepsight.cli, stepsight.launcher.step_watch as watch; watch.EARLY_S = 1; stepsight.cli.main()"
WAIT = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
NO_STEPS = "warning: no window was recorded, as no steps were seen: "
DIED = "warning: no window was recorded: the job ended "


def said(text):
    return [line.removeprefix("stepsight: ") for line in text.splitlines() if line.startswith("stepsight: ")]


def warned(done):
    return [line for line in said(done.stderr) if line.startswith("warning: ")]


def early_and_late(*command, flags=("--tool", "torch")):
    """What the launcher has said while the job waits, and what it has added by the moment that it ends."""
    with open("errors", "w") as errors:
        launcher = subprocess.Popen([PYTHON, "-c", HURRIED, "run", *flags, "--", *command], stderr=errors)
    try:
        wait_for(lambda: "no steps" in Path("errors").read_text())
        early = said(Path("errors").read_text())
    finally:
        Path("go").touch()
        assert launcher.wait(60) == 0
    return early, said(Path("errors").read_text())[len(early) :]


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_it_is_said_early_and_before_the_launcher_ends(tool, nsys):
    (early,), (late,) = early_and_late(PYTHON, script(WAIT), flags=("--tool", tool))
    assert early.startswith("no steps seen in the job's first 1 s, which may be a slow start: torch was not imported")
    assert late.startswith(f"{NO_STEPS}torch was not imported")


def test_a_python_without_stepsight_is_named_at_once_and_only_once():
    run(PYTHON, "-m", "venv", "--without-pip", "venv")
    script("", "torch.py")
    path = 'PYTHONPATH="${PYTHONPATH%%:*}"'  # Only the hook, since the tests' own may lead to stepsight.
    job = script(f"import torch\n{WAIT}")
    (early,), late = early_and_late("sh", "-c", f"{path} exec venv/bin/python {job}")
    assert early.startswith("warning: no steps can be seen: stepsight can't be imported by the job's Python")
    assert ("venv/bin/python (ModuleNotFoundError" in early, late) == (True, [])


@pytest.mark.parametrize(
    ("start", "cause"),
    [(f"{PYTHON} -W ignore -uI", "runs with -I"), (f"PYTHONPATH=src {PYTHON}", "replaced PYTHONPATH")],
)
def test_a_python_without_the_hook_is_explained(start, cause):
    (early,), _ = early_and_late("sh", "-c", f"{start} {script(WAIT)} -E")
    assert cause in early


def test_an_earlier_python_with_the_hook_does_not_hide_that():
    shell = f"{PYTHON} -c pass; PYTHONPATH=src {PYTHON} -c 'import torch, time; time.sleep(1)'"
    (line,) = warned(run(*TORCH, "sh", "-c", shell))
    assert line.startswith(f"{NO_STEPS}the job replaced PYTHONPATH")


@pytest.mark.parametrize(
    ("code", "status", "expected"),
    [
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", 0, f"{NO_STEPS}no torch optimizer was made"),
        ("import torch; torch.optim.SGD([torch.ones(1)])", 0, f"{NO_STEPS}a torch optimizer was made, and its step()"),
        ("import stepsight; stepsight.profiled(print)", 0, f"{NO_STEPS}no @profiled function was called."),
        ("import stepsight; stepsight.Profiler()", 0, f"{NO_STEPS}a Trainer or a Profiler was made"),
        ("import stepsight; stepsight.Profiler().close()", 0, "warning: nothing was recorded: the run ended after 0"),
        ("import stepsight; list(stepsight.Profiler().steps('ab'))", 0, "warning: nothing was recorded: the run ended"),
        ("import stepsight; stepsight.profiled(lambda: 1)()", 0, "warning: nothing was recorded: the process ended"),
        ("1 / 0", 1, f"{DIED}with ZeroDivisionError before its first step."),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, f"{DIED}abruptly before its first step."),
    ],
)
def test_one_cause_is_given_at_the_end(code, status, expected):
    (line,) = warned(run(*TORCH, PYTHON, "-c", code, status=status))
    assert line.startswith(expected)


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ("true", "no Python process on this machine loaded stepsight"),
        (f"{PYTHON} -c pass; {PYTHON} -c pass", "torch was not imported"),
        (f"(sleep 0.5; {PYTHON} -c pass) &", "torch was not imported"),
        (f"{' '.join(TORCH)} true", "no Python process"),
    ],
    ids=["no-python", "two-pythons", "background", "nested"],
)
def test_a_job_of_several_processes_gets_one_message(shell, cause):
    (line,) = warned(run(*TORCH, "sh", "-c", shell))
    assert line.startswith(NO_STEPS + cause)


def test_the_fallback_says_it_too_and_another_rank_does_not():
    lines = warned(run(*STEPSIGHT, "run", "--", "true", env={"STEPSIGHT_NSYS": "absent"}))
    assert [line.startswith(NO_STEPS) for line in lines] == [False, True]
    assert run(*TORCH, "true", env={"RANK": "1"}).stderr == ""


def test_the_job_is_the_launcher_and_its_observer_leaves_at_the_first_step():
    job = """
        import os, time, psutil, stepsight
        print(os.getpid(), psutil.Process().children())
        for _ in stepsight.Profiler(skip=None).steps("ab"):
            pass
        for _ in range(600):
            if not os.path.exists(os.environ["STEPSIGHT_REPLIES"]):
                break
            time.sleep(0.05)
        else:
            print("the observer stayed")
    """
    Path("temp").mkdir()
    env = {**os.environ, "TMPDIR": str(Path("temp").absolute())}
    with subprocess.Popen([*TORCH, PYTHON, script(job)], stdout=PIPE, stderr=PIPE, text=True, env=env) as launcher:
        printed, errors = launcher.communicate(timeout=90)
    assert (printed, "warning" in errors) == (f"{launcher.pid} []\n", False)
    assert list(Path("temp").iterdir()) == []
