"""What `@stepsight.profiled` adds to a call outside a window: the best of interleaved rounds, in microseconds."""

from __future__ import annotations

import asyncio
import time
import types
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import torch  # noqa: F401 - a server has it loaded, which adds a check to each call

import stepsight

CALLS, ROUNDS = 20_000, 21


def function(request: int) -> int:
    return request


async def coroutine(request: int) -> int:
    return request


async def waiting_coroutine(request: int) -> int:
    await pause()
    return request


@types.coroutine
def pause() -> Iterator[None]:
    yield


def generator(request: int) -> Iterator[int]:
    yield from range(request)


async def async_generator(request: int) -> AsyncIterator[int]:
    for chunk in range(request):
        yield chunk


async def microseconds(kind: Callable[..., Any], handler: Callable[..., Any], chunks: int) -> float:
    began = time.perf_counter()
    if kind is function:
        for _ in range(CALLS):
            handler(1)
    elif kind is coroutine:
        for _ in range(CALLS):
            await handler(1)
    elif kind is waiting_coroutine:
        for _ in range(CALLS):  # Driven by hand, since an event loop's own cost would drown the difference.
            for _ in handler(1).__await__():
                pass
    elif kind is generator:
        for _ in range(CALLS):
            for _ in handler(chunks):
                pass
    else:
        for _ in range(CALLS):
            async for _ in handler(chunks):
                pass
    return (time.perf_counter() - began) / CALLS * 1e6


async def added(kind: Callable[..., Any], chunks: int = 1) -> float:
    decorated = stepsight.profiled(skip=None)(kind)
    rounds = [[await microseconds(kind, each, chunks) for each in (decorated, kind)] for _ in range(ROUNDS)]
    with_it, without = map(min, zip(*rounds, strict=True))
    return with_it - without


async def main() -> None:
    for kind in (function, coroutine, waiting_coroutine):
        print(f"{kind.__name__}: {await added(kind):.2f} µs a call")
    for kind in (generator, async_generator):
        one, five = await added(kind), await added(kind, 5)
        print(f"{kind.__name__}: {one:.2f} µs for one chunk, and {(five - one) / 4:.2f} µs for each further one")


if __name__ == "__main__":
    asyncio.run(main())
