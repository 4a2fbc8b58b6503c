"""A call that is made only while no other thread can run, beside real threads of each kind."""

import json

import pytest
from support import PYTHON, run, script

JOB = """
import asyncio, concurrent.futures, ctypes, json, queue, sys, threading, time
from stepsight.capture.torch import other_threads

libc, keeping_the_gil = ctypes.CDLL(None), ctypes.PyDLL(None)

def start(work, *arguments):
    threading.Thread(target=work, args=arguments, name="mine", daemon=True).start()

def start_native(function, argument):
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, function, ctypes.c_void_p(argument))

def spin():
    while True:
        pass

def call_alone(call=lambda: None, prepare=lambda: None):
    calls, interval = [], sys.getswitchinterval()
    names = other_threads.call_alone(lambda: calls.append(call()), prepare)
    assert (len(calls), sys.getswitchinterval()) == (0 if names else 1, interval)
    return names
"""


def blocking_threads(setup, timeout_s):
    job = (
        f"{JOB}\n{setup}\nother_threads.IDLE_TIMEOUT_S = {timeout_s}\ntime.sleep(0.2)\nprint(json.dumps(call_alone()))"
    )
    return json.loads(run(PYTHON, script(job), env={"OMP_NUM_THREADS": "2"}).stdout)


def test_threads_that_wait_in_ordinary_ways_are_no_obstacle():
    setup = """
import torch, stepsight
torch.ones(2**20).sum()
batches = iter(torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1))
next(batches)
(pool := concurrent.futures.ThreadPoolExecutor()).submit(int)
start(queue.Queue().get, True, 600)
start(lambda: time.sleep(600) if sys.version_info >= (3, 11) else None)
start(asyncio.run, asyncio.sleep(600))
(profiler := stepsight.Profiler(skip=0, count=1)).step().__enter__()
"""
    assert blocking_threads(setup, timeout_s=30) == []


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("start(spin)", "mine"),
        ("start(lambda: libc.sleep(600))", "mine"),
        ("start(lambda: libc.poll(None, 0, -1))", "mine"),
        ("start_native(libc.sleep, 600)", "an unnamed native thread"),
    ],
    ids=["running", "asleep in native code", "waiting for a file in native code", "native"],
)
def test_a_thread_that_could_wake_inside_native_code_prevents_the_call(setup, name):
    assert blocking_threads(setup, timeout_s=0.25) == [name]


def test_a_thread_that_keeps_waking_never_runs_during_the_call_or_after_the_preparation():
    job = """
turns, seen, made = 0, [], 0

def wake():
    global turns
    while not threading.Event().wait(0.002):
        turns += 1
        libc.usleep(500)
        turns += 1

def prepare():
    seen[:] = [turns]
    time.sleep(0.0005)

def call():
    for _ in range(3):  # Python would switch threads between these.
        keeping_the_gil.usleep(6000)
    assert (turns, turns % 2) == (seen[0], 0)

start(wake)
while made < 50:
    made += not call_alone(call, prepare)
before = turns
time.sleep(1)
assert turns > before
print(made)
"""
    assert run(PYTHON, script(JOB + job), timeout=300).stdout == "50\n"
