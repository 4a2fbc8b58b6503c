"""A FastAPI server with every kind of handler. PROFILED holds the decorator's options; without it none is used."""

from __future__ import annotations

import asyncio
import gc
import json
import os
import sys
import time

import psutil
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

import stepsight
from stepsight.session.calls.call import CallRegistry

if os.environ.get("WITH_TORCH"):
    import torch  # noqa: F401

options = os.environ.get("PROFILED")
profiled = stepsight.profiled(**json.loads(options)) if options else lambda function: function
app = FastAPI()
cleaned_up = {"begun": 0, "ended": 0}


class Question(BaseModel):
    n: int


@app.get("/sync")
@profiled
def in_pool(n: int):
    with stepsight.annotate("compute"):
        time.sleep(0.001)
    if n % 7 == 0:
        raise HTTPException(418, f"no {n}")
    return {"square": n * n}


@app.post("/async")
@profiled
async def on_loop(question: Question) -> Question:
    await asyncio.sleep(0.001)
    return Question(n=question.n // (question.n % 11))


def words(n):
    with stepsight.annotate("prefill"):
        time.sleep(0.001)
    for index in range(4):
        if index == 2 and n % 13 == 0:
            raise RuntimeError("broke off")
        yield f"{n}.{index} "


async def async_words(n):
    cleaned_up["begun"] += 1
    try:
        for index in range(4):
            with stepsight.annotate("decode"):
                await asyncio.sleep(0.002 if n % 3 or not index else 0.2)
            yield f"{n}.{index} "
    finally:
        cleaned_up["ended"] += 1


@app.get("/stream")
@profiled
def stream(n: int):
    return StreamingResponse(words(n), headers={"x-n": str(n)})


@app.get("/async-stream")
@profiled
async def async_stream(n: int):
    return StreamingResponse(async_words(n))


decorated_words = profiled(async_words)


@app.get("/decorated-stream")
async def decorated_stream(n: int):
    return StreamingResponse(decorated_words(n))


@app.get("/state")
async def state(collect: bool = False):
    if collect:
        gc.collect()
    calls = CallRegistry.current
    return {
        "pid": os.getpid(),
        "open": len(calls.open) + len(calls.busy_threads),
        "recording": calls.ended_in_window is not None,
        "streams": cleaned_up["begun"] - cleaned_up["ended"],
        "blocks": sys.getallocatedblocks(),
        "rss": psutil.Process().memory_info().rss,
    }
