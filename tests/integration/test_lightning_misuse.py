"""The Lightning callback where no Trainer runs it."""

import importlib
import logging.handlers

import pytest
import torch
from support import PYTHON, run, script

from stepsight.frontends.lightning import misuse
from stepsight.lightning import StepsightCallback
from stepsight.system.messages import Warner


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(misuse, "_warner", Warner())
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("stepsight"), "handlers", [handler])
    return lambda: [record.getMessage() for record in handler.buffer]


@pytest.mark.parametrize(
    ("package", "launched", "advice"),
    [("lightning.fabric", False, "Start the job with `stepsight run"), ("lightning_fabric", True, "by itself")],
)
def test_fabric_is_told_once_at_its_setup_and_no_hook_raises(package, launched, advice, warnings, monkeypatch):
    if launched:
        monkeypatch.setenv("STEPSIGHT_LAUNCH", "{}")
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", callbacks=[StepsightCallback()])
    model = torch.nn.Linear(2, 2)
    _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    (warning,) = warnings()
    assert "does nothing in Fabric" in warning
    assert advice in warning

    optimizer.step()
    for hook in ("setup", "teardown", *(name for name in dir(StepsightCallback) if name.startswith("on_"))):
        fabric.call(hook)
        fabric.call(hook, torch.ones(2), 0)
        fabric.call(hook, fabric, model, batch=None, batch_idx=0, trainer=fabric)
    assert warnings() == [warning]


def test_a_callback_that_nothing_ran_is_mentioned_at_exit_unless_another_process_may_have():
    job = """
        import atexit, os, pickle, sys
        from stepsight.lightning import StepsightCallback

        def exit_handlers(case):
            print(case, file=sys.stderr, flush=True)
            atexit._run_exitfuncs()

        exit_handlers("imported")
        StepsightCallback(), StepsightCallback()
        sys.last_value = ValueError()
        exit_handlers("failed")
        del sys.last_value
        StepsightCallback(), StepsightCallback()
        exit_handlers("unused")

        from stepsight.frontends.lightning import misuse
        misuse._warner = type(misuse._warner)()
        callback = StepsightCallback()
        if os.fork() == 0:
            pickle.dumps(callback)
            os._exit(0)
        os.wait()
        exit_handlers("used in a child")
    """
    lines = run(PYTHON, script(job)).stderr.splitlines()
    assert lines.pop(3).startswith("stepsight: warning: nothing was recorded: a StepsightCallback was made, and no")
    assert lines == ["imported", "failed", "unused", "used in a child"]
