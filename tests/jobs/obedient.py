"""`obedient.py loop|server [torch]` runs each line of its input as Python, so that a test chooses when a fault comes.

It answers each line with the number of steps so far, and exits with status 7 when its input ends.
"""

import importlib
import os
import sys
import time

import stepsight
from stepsight.session.window import Window

COUNT = 3
steps, torch = 0, importlib.import_module("torch") if "torch" in sys.argv else None


class Tracker:
    error = None

    def __init__(self):
        self.windows = 0

    def log(self, summary, files):
        if self.error:
            raise self.error
        self.windows += 1


def work():
    global steps
    steps += 1
    for _ in range(50 if torch else 0):
        torch.ones(4).sum()


first, second = Tracker(), Tracker()
options = {"skip": None, "count": COUNT, "trackers": [first, second]}
if "server" in sys.argv:
    front_end = step = stepsight.profiled(**options, time_limit_s=600)(work)
else:
    front_end = stepsight.Profiler(**options)

    def step():
        with front_end.step():
            work()


def enter():
    """Go one step into a window."""
    front_end.arm()
    while "server" in sys.argv and getattr(Window.active, "opened_at", None) is None:
        time.sleep(0.01)
    step()


def leave():
    for _ in range(COUNT - 1):
        step()
    if getattr(Window.active, "awaits_detail", False):
        step()
    while Window.active is not None:
        time.sleep(0.01)


def window():
    """Record one, and wait for its result."""
    enter(), leave(), front_end.close()


def limit(**seconds):
    for name, module in list(sys.modules.items()):
        if name.startswith("stepsight."):
            vars(module).update({key: value for key, value in seconds.items() if key in vars(module)})


print(os.getpid(), flush=True)
for line in sys.stdin:
    exec(line)
    print(steps, flush=True)
sys.exit(7)
