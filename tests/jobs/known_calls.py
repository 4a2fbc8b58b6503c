"""Overlapping calls whose GPU work is known: `python known_calls.py MODE...` records a window of 12 for each mode.

A call copies 1 MiB in, and launches 3 `neg` kernels in prefill and 4 `abs` ones in decode. In the mode `batch` another
thread does all of that, for several calls at a time.
"""

import asyncio
import os
import queue
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch

import stepsight

device = "cuda" if torch.cuda.is_available() else "cpu"
host, x = torch.ones(2**18), torch.ones(2**18, device=device)
x.neg(), x.abs()
profiled = stepsight.profiled(skip=None, count=12, trackers=[])
waiting = queue.SimpleQueue()


def prefill():
    x.copy_(host)
    for _ in range(3):
        x.neg()
        time.sleep(0.001)


def decode():
    x.abs()
    time.sleep(0.001)


@profiled
def threads():
    list(stream.__wrapped__())


@profiled
def stream():
    with stepsight.annotate("prefill"):
        prefill()
    for _ in range(4):
        with stepsight.annotate("decode"):
            yield decode()


@profiled
async def loop():
    await asyncio.to_thread(stepsight.annotate("prefill")(prefill))
    with stepsight.annotate("decode"):
        for _ in range(4):
            x.abs()
            await asyncio.sleep(0.001)


@profiled
async def batch():
    waiting.put(done := Future())
    await asyncio.wrap_future(done)


def batcher():
    while True:
        calls = [waiting.get() for _ in range(8)]
        with stepsight.annotate("prefill"):
            for _ in calls:
                prefill()
        with stepsight.annotate("decode"):
            for _ in range(4 * len(calls)):
                decode()
        for done in calls:
            done.set_result(None)


@profiled
def graphs():
    """A capture is under way at nearly every moment, and so at the window's edges."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.neg()
        time.sleep(0.05)
    graph.replay()


async def call(mode):
    if mode == "stream":
        chunks = stream()
        while await asyncio.to_thread(next, chunks, True) is None:
            pass
    elif mode in ("loop", "batch"):
        await globals()[mode]()
    else:
        await asyncio.to_thread(globals()[mode])


async def main():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
    threading.Thread(target=batcher, daemon=True).start()
    for mode in sys.argv[1:]:
        before, deadline = len(profiled.summaries), time.monotonic() + float(os.environ.get("SECONDS_A_MODE", 60))

        async def client(mode=mode, before=before, deadline=deadline):
            while len(profiled.summaries) == before and time.monotonic() < deadline:
                await call(mode)

        asyncio.get_running_loop().call_later(0.3, profiled.arm)
        clients = [asyncio.create_task(client()) for _ in range(1 if mode == "graphs" else 8)]
        done, pending = await asyncio.wait(clients, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(0.2)
        for each in pending:
            each.cancel()
        for each in done:
            each.result()


asyncio.run(main())
print("the end")
