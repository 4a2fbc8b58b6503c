"""`failing_parts.py FRONT_END PART...` runs a short job once for each function of stepsight's that the job uses.

In each run one function raises whenever it is called. A function is tried if its full name starts with one of the
parts, and with none of those that have a minus before them. It prints, as JSON, how many were tried, and for each
function that harmed the job, how. `./python` stands in for the interpreter of stepsight's helper processes.
"""

import functools
import importlib
import inspect
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import torch

import stepsight
from stepsight.capture import ranges
from stepsight.config.launch import Launch
from stepsight.frontends import auto
from stepsight.session.window import Window

STEPS = 9
LIGHTNING_MODULES = ("lightning", "frontends.lightning.steps")
OPTIONS = {"skip": 3, "count": 3, "upload_raw": True}


class Injected(Exception):
    pass


class Tracker:
    def log(self, summary, files):
        pass


def loop():
    done = 0
    with stepsight.Profiler(**OPTIONS, trackers=[Tracker()]) as profiler:
        for index in profiler.steps(range(STEPS)):
            with stepsight.annotate("work"):
                done += int(torch.ones(1).sum())
            if index == STEPS - 1:
                assert not is_recording(), "it was recording after the window"
    return done


def unchanged():
    os.environ.update(Launch({"skip": 3, "count": 3}).to_environment())
    auto.start()
    optimizer, done = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters()), 0
    for batch in torch.utils.data.DataLoader(torch.ones(STEPS, 2)):
        model(batch).sum().backward()
        optimizer.step()
        done += 1
    if auto._driver is not None:
        auto._driver.close()
    return done


def server():
    @stepsight.profiled(**OPTIONS, trackers=[Tracker()])
    def handler():
        time.sleep(0.01)
        return int(torch.ones(1).sum())

    done = sum(handler() for _ in range(STEPS))
    handler.close()
    return done


def lightning():
    import lightning.pytorch as pl
    from tiny import loader, model_class, trainer

    from stepsight.lightning import StepsightCallback

    fitting = trainer(pl, StepsightCallback(**OPTIONS), limit_val_batches=1, val_check_interval=4)
    fitting.fit(model := model_class(pl)(), loader(STEPS), loader(1))
    return len(model.losses)


def is_recording():
    flagged = torch.autograd.profiler._is_profiler_enabled
    return torch.autograd._profiler_enabled() or flagged or ranges.recorder or Window.active


def check(job):
    prepare = torch.autograd.profiler.profile._prepare_trace
    assert job() == STEPS, "it did other work"
    assert not is_recording(), "it was recording after the run"
    assert torch.autograd.profiler.profile._prepare_trace is prepare, "torch stayed patched"
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, "the SIGTERM handler stayed"


def in_a_child(work):
    """Give what it returns, or its exception."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            threading.excepthook = lambda failure: os.write(writer, b'"a thread died"\n')
            result = work()
        except BaseException:
            result = traceback.format_exc()
        os.write(writer, json.dumps(result).encode() + b"\n")
        os._exit(0)
    os.close(writer)
    with open(reader) as answers:
        answer = json.loads(answers.readline()) if select.select([answers], [], [], 120)[0] else "it hung"
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return answer


def own_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith("stepsight.")]


def functions():
    """By their full names: each with its owner, and its name there."""
    found = {}
    for module in own_modules():
        classes = [each for each in vars(module).values() if inspect.isclass(each)]
        for owner in (module, *classes):
            for name, value in vars(owner).items():
                if inspect.isfunction(value) and value.__module__ == module.__name__:
                    found[f"{module.__name__.removeprefix('stepsight.')}.{value.__qualname__}"] = owner, name
    return found


def used_by(job):
    called = set()
    for install in (sys.setprofile, threading.setprofile):
        install(lambda frame, event, argument: called.add(frame.f_code))
    check(job)
    sys.setprofile(None)
    return [name for name, place in functions().items() if inspect.unwrap(getattr(*place)).__code__ in called]


def check_with_failure(job, name):
    def fail(*args, **kwargs):
        raise Injected(name)

    owner, attribute = functions()[name]
    function = getattr(owner, attribute)
    guarded = getattr(function, "__wrapped__", None) and function.__code__.co_name == "guarded"
    for holder in (owner, *own_modules()):
        if vars(holder).get(attribute) is function:
            setattr(holder, attribute, stepsight.session.steps._guarded(fail) if guarded else fail)
    check(job)


def main(front_end, *parts):
    for module in LIGHTNING_MODULES if front_end == "lightning" else ("frontends.loop", "frontends.serving.decorator"):
        importlib.import_module(f"stepsight.{module}")
    with torch.profiler.profile():  # Its first start is slow.
        job = globals()[front_end]
    if front_end == "unchanged":
        torch.optim.SGD([torch.ones(1)])  # It loads torch's compiler.
    sys.executable = str(Path("python").absolute())
    used = in_a_child(functools.partial(used_by, job))
    assert isinstance(used, list), used
    skipped = tuple(part[1:] for part in parts if part.startswith("-"))
    tried = [name for name in used if name.startswith(parts) and not name.startswith(skipped)]
    harms = {name: in_a_child(functools.partial(check_with_failure, job, name)) for name in tried}
    print(json.dumps({"tried": len(tried), "harms": {name: harm for name, harm in harms.items() if harm}}))


main(*sys.argv[1:])
