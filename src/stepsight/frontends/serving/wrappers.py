"""Wrapping a handler in a function of the same kind.

Most calls are quiet: no window is near, and no tool listens. For functions and coroutines, what `Call` and `Board`
would do for those is written out here, since each method call would take a twentieth of a call's 2 µs.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
import types
from collections.abc import Generator
from typing import Any

from stepsight.frontends.serving import streams
from stepsight.frontends.serving.streams import Function
from stepsight.session.calls.call import Board, Call, begin_call


def wrap(function: Function, name: str) -> Function:
    kinds, begin = (function, type(function).__call__), functools.partial(begin_call, name)
    if any(map(inspect.iscoroutinefunction, kinds)):
        made = _coroutine(function, name)
    elif any(map(inspect.isgeneratorfunction, kinds)):
        made = streams.generator(function, begin)
    elif any(map(inspect.isasyncgenfunction, kinds)):
        made = streams.async_generator(function, begin)
    else:
        made = _plain(function, name)
    # Frameworks look up postponed annotations in a handler's globals. So a wrapper takes the function's, and reaches
    # its helpers, even those that are built in, through its closure.
    names = getattr(inspect.unwrap(function), "__globals__", made.__globals__)
    wrapper = types.FunctionType(made.__code__, names, closure=made.__closure__)
    return functools.update_wrapper(wrapper, function, updated=("__dict__",) if inspect.isroutine(function) else ())


def _plain(function: Function, name: str) -> Function:
    boards, make_call, in_full, follow, whole = Board, Call, _call_in_full, streams.follow, streams.whole_types
    take, kind_of, thread_id, clock = next, type, threading.get_ident, time.perf_counter
    before_torch_2_3 = getattr(sys.modules.get("torch._utils"), "is_compiling", bool)
    compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", before_torch_2_3)

    def profiled(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return function(*args, **kwargs)
        board = boards.current
        context, opened, busy = boards.context, board.open, board.busy
        if (number := context.get()) in opened:
            return in_full(make_call(board, number, False), function, args, kwargs)
        number = take(board.numbers)
        if number >= board.quiet_until:
            return in_full(make_call(board, number).begin(name), function, args, kwargs)
        opened.add(number)
        busy.append(thread := thread_id())
        token, began = context.set(number), clock()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            board.leave(thread, token)
            make_call(board, number).fail(error)
            raise
        if board.ended is None and kind_of(result) in whole:
            context.reset(token)
            busy.remove(thread)
            opened.discard(number)
            board.durations.append((name, clock() - began))
            return result
        board.leave(thread, token)
        return follow(make_call(board, number, True, name, began), result)

    return profiled


def _call_in_full(call: Call, function: Function, args: Any, kwargs: Any) -> Any:
    thread, token = call.board.enter(call.number)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        call.board.leave(thread, token)
        call.fail(error)
        raise
    call.board.leave(thread, token)
    return streams.follow(call, result)


def _coroutine(function: Function, name: str) -> Function:
    boards, make_call, in_full, follow, whole = Board, Call, _await_in_full, streams.follow, streams.whole_types
    take, kind_of, resume_quietly, clock = next, type, _resume_quietly, time.perf_counter
    native = inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_COROUTINE
    start = function if native else lambda *args, **kwargs: function(*args, **kwargs).__await__()

    async def profiled(*args: Any, **kwargs: Any) -> Any:
        board = boards.current
        context, opened = boards.context, board.open
        if (number := context.get()) in opened:
            return await in_full(make_call(board, number, False), start, args, kwargs)
        number = take(board.numbers)
        if number >= board.quiet_until:
            return await in_full(make_call(board, number).begin(name), start, args, kwargs)
        opened.add(number)
        token, began = context.set(number), clock()
        try:
            result = await resume_quietly(board, number, start(*args, **kwargs))
        except BaseException as error:
            make_call(board, number).fail(error)
            raise
        finally:
            try:  # noqa: SIM105
                context.reset(token)
            except ValueError:  # The garbage collector is closing it, in another context.
                pass
        if board.ended is None and kind_of(result) in whole:
            opened.discard(number)
            board.durations.append((name, clock() - began))
            return result
        return follow(make_call(board, number, True, name, began), result)

    return profiled


async def _await_in_full(call: Call, start: Function, args: Any, kwargs: Any) -> Any:
    try:
        inner = start(*args, **kwargs)
    except BaseException as error:
        call.fail(error)
        raise
    return await streams.await_result(call, inner)


@types.coroutine
def _resume_quietly(board: Board, number: int, inner: Any) -> Generator[Any, Any, Any]:
    """Until a window opens, a coroutine's slices need no marks: while it runs, its loop can begin no other call."""
    value = None
    due: list[Any]
    while board.ended is None:
        try:
            awaited = inner.send(value)
        except StopIteration as stop:
            return stop.value
        try:
            value = yield awaited
        except BaseException as error:
            due = [(inner.throw, error)]
            break
    else:
        due = [(inner.send, value)]
    rest: Any = streams.drive(Call(board, number, False), inner, False, due)
    return (yield from rest)
