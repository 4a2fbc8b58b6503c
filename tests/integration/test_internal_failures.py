"""Failures inside stepsight: none reaches the job, every start is undone, and each can be diagnosed."""

import json
import logging.handlers
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs.tiny import loader, model_class, trainer
from support import DATA, JOBS, PYTHON, ROOT, STEPSIGHT, executable, run, script, spans, windows

import stepsight
from stepsight.capture import device
from stepsight.capture.torch import kineto
from stepsight.capture.torch import threaded as torch_threads
from stepsight.lightning import StepsightCallback
from stepsight.system.messages import warn

# Failing these would test nothing: they are the ways in, the guards, and the undoing itself.
SAFETY_NET = (
    *("system.switches", "system.messages", "config"),
    *("frontends.annotation", "frontends.loop", "frontends.serving.decorator", "frontends.callback"),
    *(f"session.steps.StepDriver.{name}" for name in ("end_step", "close", "count_batch", "attempt")),
    *("frontends.auto.driver", "frontends.auto.start", "frontends.auto.hooks.Hooks._tell", "frontends.batches"),
    *("frontends.auto.phases.PhaseMarker.fail", "frontends.auto.steps.StepFinder.finish"),
    *("session.step_windows.StepWindows.close", "session.session.Session.close_window"),
    *(f"session.window.Window.{name}" for name in ("close", "_stop", "_release", "_stopping_on_failure")),
    *("capture.torch.backend.TorchBackend.stop", "capture.torch.threaded.ThreadedTorchBackend.stop"),
    *("capture.torch.threaded.ThreadedTorchBackend._record", "capture.torch.state.clear_running_flag"),
    *(f"session.sigterm.guard.SigtermGuard.{name}" for name in ("set_wanted", "_remove", "_is_in_place")),
    *("session.sigterm.guard._Deadline._await_signal", "capture.budget.StepBudget._run"),
    *("capture.line_sampler.LineSampler._run", "capture.line_sampler.LineSampler.stop", "live.monitor.Monitor._run"),
    *("session.loop_window.LoopWindow.close", "session.loop_window.LoopWindow._stop"),
    *("session.calls.window.CallWindow.close", "session.calls.window.CallWindow._stop"),
    *(f"session.calls.driver.CallDriver.{name}" for name in ("_close_window", "close", "_on_call", "_run")),
    "session.calls.driver.CallDriver._request_close",  # Without it, `close` returns while the window is being finished.
    *(f"frontends.lightning.steps._ProfilerPatch.{name}" for name in ("__call__", "_handle")),
    "frontends.lightning.steps._Shortcut.__call__",
    "frontends.lightning.steps.LightningSteps.pause",
)
SERVER_PARTS = (
    "capture",
    "markers",
    "session.session",
    "session.window",
    "session.calls.window",
    "session.calls.driver",
    "session.sigterm",
)
LIGHTNING_PARTS = (
    "frontends.lightning.steps",
    "frontends.patches",
    "session.step_ranges",
    "lightning.StepsightCallback._is_in_charge",
)
BROKEN_JOB = """
    import stepsight
    from stepsight.capture import device

    def broken_synchronize():
        raise KeyError("planted")

    device.synchronize = broken_synchronize
    with stepsight.Profiler(skip=1, count=1, every=2) as profiler:
        print(len(list(profiler.steps(range(6)))))
"""


@pytest.mark.provokes("Injected", "StepsightError")
@pytest.mark.parametrize(
    ("front_end", "parts", "fewest"),
    [
        ("loop", [""], 150),
        ("unchanged", ["frontends.auto"], 30),
        ("server", SERVER_PARTS, 60),
        ("lightning", LIGHTNING_PARTS, 20),
    ],
    ids=["loop", "unchanged", "server", "lightning"],
)
def test_whichever_function_fails_the_job_goes_on_and_nothing_stays_on(front_end, parts, fewest):
    quick_analysis = f'exec cp {DATA}/summary-v1.json "$(dirname "$5")/summary.json"'
    executable("python", f'case "$*" in *stepsight.session.worker*) {quick_analysis};; esac\nexec {PYTHON} "$@"')
    done = run(PYTHON, JOBS / "failing_parts.py", front_end, *parts, *(f"-{name}" for name in SAFETY_NET))
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["harms"] == {}
    assert result["tried"] >= fewest


def fail(*args, **kwargs):
    raise RuntimeError("planted")


@pytest.mark.provokes("RuntimeError")
@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_torchs_profiler_is_stopped_when_its_own_method_fails_halfway(monkeypatch, method):
    real = getattr(torch.autograd.profiler.profile, method)
    monkeypatch.setattr(
        torch.autograd.profiler.profile, method, lambda self, *_: fail(method == "__enter__" and real(self))
    )
    with stepsight.Profiler(skip=1, count=2) as profiler:
        enabled = [torch.autograd._profiler_enabled() for _ in profiler.steps(range(6))]
    assert enabled[4:] == [False, False]
    monkeypatch.undo()
    with torch.profiler.profile() as own:
        torch.ones(2).cumsum(0)
    assert [row.count for row in own.key_averages() if row.key == "aten::cumsum"] == [1]


@pytest.mark.parametrize("interrupted_call", [2, 3], ids=["as it opens", "as it closes"])
def test_ctrl_c_at_a_windows_edge_leaves_no_profiler_on(monkeypatch, interrupted_call):
    calls = []

    def synchronize():
        calls.append(None)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(device, "synchronize", synchronize)
    with pytest.raises(KeyboardInterrupt), stepsight.Profiler(skip=1, count=2) as profiler:
        list(profiler.steps(range(5)))
    assert not torch.autograd._profiler_enabled()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_manual_optimization_on_a_torch_without_is_compiling(monkeypatch):
    class Manual(model_class(pl)):
        def training_step(self, batch):
            self.manual_backward(self.net(batch).sum())

    model = Manual()
    model.automatic_optimization = False
    monkeypatch.delattr(torch.compiler, "is_compiling")
    trainer(pl, StepsightCallback(skip=2, count=2)).fit(model, loader(6))
    assert spans() == [(2, 2)]


@pytest.mark.provokes("FileNotFoundError")
def test_a_working_folder_that_has_been_deleted(capsys):
    Path("gone").mkdir()
    os.chdir("gone")
    Path("../gone").rmdir()
    with stepsight.Profiler(skip=0, count=1) as profiler:
        assert list(profiler.steps(range(3))) == [0, 1, 2]
    assert "could not set up profiling" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["2.2.2", "2.99.0+cu130", "2.13.0a0+git1234", "2.13.0.dev20260101", "unknown"])
def test_torchs_cpp_functions_are_called_only_on_tested_releases(version):
    assert kineto._library(version) is None
    assert kineto._library(torch.__version__) is not None


def test_a_server_on_an_untested_torch_still_gets_its_window():
    job = """
        import time, torch, stepsight
        torch.__version__ = "2.99.0"
        handler = stepsight.profiled(skip=0, count=2)(lambda: time.sleep(0.02))
        while not handler.summaries:
            handler()
    """
    run(PYTHON, script(job), timeout=120)
    (summary,) = windows()
    assert (summary["steps"]["count"], torch_threads.HELD_THE_GIL in summary["notes"]) == (2, True)


@pytest.mark.provokes("KeyError")
@pytest.mark.parametrize("debug", ["1", "0"])
def test_debug_shows_tracebacks(debug):
    done = run(PYTHON, script(BROKEN_JOB), env={"STEPSIGHT_DEBUG": debug})
    assert (done.stdout, done.stderr.count("stepsight: warning: could not record a window")) == ("6\n", 1)
    assert ("in broken_synchronize" in done.stderr) == (debug == "1")


def test_debug_shows_the_traceback_of_a_command():
    said = run(*STEPSIGHT, "summarize", "absent", env={"STEPSIGHT_DEBUG": "1"}, status=2).stderr
    assert "Traceback" in said
    assert said.splitlines()[-1].startswith("stepsight: absent: No such file")


@pytest.mark.provokes("StepsightError")
def test_debug_shows_the_traceback_of_the_analysis_process(monkeypatch, capsys):
    monkeypatch.setenv("STEPSIGHT_DEBUG", "1")
    monkeypatch.setattr("stepsight.capture.torch.backend.check_written", lambda trace: trace.write_text("{"))
    with stepsight.Profiler(skip=0, count=1) as profiler:
        list(profiler.steps(range(2)))
    assert "in analyse_window" in capsys.readouterr().err


def test_messages_follow_the_loggers_level_and_handlers_and_outlast_a_reconfiguration(monkeypatch, capsys):
    logger, own = logging.getLogger("stepsight"), logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, own])
    logger.disabled = True  # As `logging.config` leaves it.
    warn("100% of %s")
    logger.setLevel(logging.ERROR)
    warn("unwanted")
    logger.setLevel(logging.DEBUG)
    assert capsys.readouterr().err == "stepsight: warning: 100% of %s\n"
    assert [(record.levelno, record.getMessage()) for record in own.buffer] == [(logging.WARNING, "100% of %s")]


def test_a_failure_that_a_test_did_not_ask_for_fails_it():
    script(BROKEN_JOB)
    Path("conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    Path("failure_log").symlink_to(ROOT / "tests/failure_log")
    test = script(f"from support import *\ndef test_it(): run(PYTHON, {os.path.abspath('job.py')!r})", "test_it.py")
    options = ("--basetemp=temp", "-o", f"pythonpath={ROOT}/tests")
    assert "caught an unexpected KeyError" in run(PYTHON, "-m", "pytest", *options, test, status=1).stdout
