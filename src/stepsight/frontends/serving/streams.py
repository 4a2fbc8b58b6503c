"""Running a coroutine or a stream slice by slice, so that its call lasts to its result or its last chunk."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from stepsight import markers
from stepsight.session.calls.call import Call
from stepsight.system.classes import is_a
from stepsight.system.generators import first_step, running_loop
from stepsight.system.messages import attempt_quietly, log_failure

Begin = Callable[[], Call]
Function = Callable[..., Any]

_STREAMING_RESPONSES = {"StreamingResponse", "EventSourceResponse"}  # Starlette's, and sse-starlette's.
_MOST_TYPES = 1000

_finished_types: set[type] = set()  # Of results that leave nothing to follow.


@types.coroutine
def run_in_slices(call: Call, inner: Any, streams: bool = False) -> Generator[Any, Any, Any]:
    """`yield from inner`, with each resumption a slice of the call. No chunk is kept once it has been handed on."""
    registry, resume, value = call.registry, inner.send, None
    while True:
        thread, token = registry.enter(call.number)
        try:
            items = [resume(value)]
        except StopIteration as stop:
            return stop.value
        finally:
            value = None
            registry.leave(thread, token)
        if streams and not call.streaming:
            call.mark_first_chunk()
        try:
            resume, value = inner.send, (yield items.pop())
        except BaseException as thrown:
            resume, value = inner.throw, thrown


def wrap_generator(function: Function, begin: Begin) -> Function:
    run: Any = run_in_slices

    def profiled(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call = begin()
        try:
            result = yield from run(call, function(*args, **kwargs), True)
        except BaseException as error:
            call.fail(error)
            raise
        call.end()
        return result

    return profiled


def wrap_async_generator(function: Function, begin: Begin) -> Function:
    run, start = run_in_slices, first_step

    async def profiled(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = begin()
        try:
            inner = function(*args, **kwargs)
            step = start(inner)
            while True:
                try:
                    chunks = [await run(call, step)]
                except StopAsyncIteration:
                    break
                if not call.streaming:
                    call.mark_first_chunk()
                try:
                    step = inner.asend((yield chunks.pop()))
                except BaseException as error:
                    step = inner.athrow(error)
        except BaseException as error:
            step = None  # It can hold the error, whose traceback holds this frame.
            call.fail(error)
            raise
        call.end()

    return profiled


def follow(call: Call, result: Any) -> Any:
    """End a call whose handler has returned, unless what it returned has yet to run."""
    kind = type(result)
    if kind in _finished_types:
        pass
    elif kind in (types.GeneratorType, types.AsyncGeneratorType, types.CoroutineType):
        try:
            if followed := _follow_lazy(call, result):
                return followed
        except Exception as error:
            log_failure("follow a call's result", error)
    elif any(is_a(result, name) for name in _STREAMING_RESPONSES):
        with attempt_quietly("follow a streamed response"):
            if hasattr(getattr(result, "body_iterator", None), "__aiter__"):
                result.body_iterator = _follow_body(call, result.body_iterator)
                return result
    elif len(_finished_types) < _MOST_TYPES:
        _finished_types.add(kind)
    call.end()
    return result


class _UnfinishedCall:
    """What is left of a call whose handler has returned a stream. A stream that is dropped unread ends it too."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def begin(self) -> Call:
        return self.call

    def begin_in_task(self) -> Call:
        """When its client leaves, a response's task ends with the stream still open."""
        if running_loop() is not None and (task := sys.modules["asyncio"].current_task()):
            task.add_done_callback(self._abandon)
        return self.call

    def _abandon(self, task: object = None) -> None:
        self.call.end(markers.CANCELLED)

    __del__ = _abandon


def _follow_lazy(call: Call, result: Any) -> Any:
    """One that has started is left as it is, since a new one could not be sent a value."""
    if any(getattr(result, f"{prefix}_suspended", False) for prefix in ("gi", "ag", "cr")):
        return None
    if inspect.iscoroutine(result):
        return _await_returned(_UnfinishedCall(call), result)
    if inspect.isawaitable(result):  # A generator from types.coroutine.
        return None
    wrap = wrap_generator if inspect.isgenerator(result) else wrap_async_generator
    return wrap(lambda: result, _UnfinishedCall(call).begin)()


async def _await_returned(rest: _UnfinishedCall, inner: Any) -> Any:
    call = rest.call
    rest.call = Call(call.registry, call.number)  # So that `rest` no longer ends the call: a stream may yet follow.
    try:
        result = await run_in_slices(call, inner)
    except BaseException as error:
        call.fail(error)
        raise
    return follow(call, result)


def _follow_body(call: Call, body: Any) -> Any:
    in_threads: Any = getattr(sys.modules.get("starlette.concurrency"), "iterate_in_threadpool", None)
    if in_threads is not None and getattr(body, "ag_code", None) is in_threads.__code__:
        # A plain generator, whose chunks are made on the pool's threads. Those have to be slices as well.
        source = body.ag_frame.f_locals.get("iterator") if body.ag_frame else None
        if inspect.isgenerator(source):
            body = in_threads(wrap_generator(lambda: source, functools.partial(Call, call.registry, call.number))())
    chunks = body if inspect.isasyncgen(body) else _each(body)
    return wrap_async_generator(lambda: chunks, _UnfinishedCall(call).begin_in_task)()


async def _each(chunks: Any) -> AsyncGenerator[Any, None]:
    async for chunk in chunks:
        yield chunk
