"""Wrapping a handler in a function of the same kind, each call of which is a step."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any

from stepsight.frontends.serving import streams
from stepsight.frontends.serving.streams import Function
from stepsight.session.calls.call import begin_call


def wrap(function: Function, name: str) -> Function:
    """Frameworks look up a handler's postponed annotations in its globals, so the wrapper takes the function's.

    Each wrapper here and in streams.py must therefore reach its helpers through its closure.
    """
    kinds, begin = (function, type(function).__call__), functools.partial(begin_call, name)
    if any(map(inspect.iscoroutinefunction, kinds)):
        made = _wrap_coroutine(function, name)
    elif any(map(inspect.isgeneratorfunction, kinds)):
        made = streams.wrap_generator(function, begin)
    elif any(map(inspect.isasyncgenfunction, kinds)):
        made = streams.wrap_async_generator(function, begin)
    else:
        made = _wrap_function(function, name)
    names = getattr(inspect.unwrap(function), "__globals__", made.__globals__)
    wrapper = types.FunctionType(made.__code__, names, closure=made.__closure__)
    return functools.update_wrapper(wrapper, function, updated=("__dict__",) if inspect.isroutine(function) else ())


def _wrap_function(function: Function, name: str) -> Function:
    begin, follow = begin_call, streams.follow
    # Unlike `is_compiling`, this is not true while another thread compiles.
    before_torch_2_3 = getattr(sys.modules.get("torch._utils"), "is_compiling", bool)
    is_being_traced = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", before_torch_2_3)

    def profiled(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            return function(*args, **kwargs)
        call = begin(name)
        thread, token = call.registry.enter(call.number)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            call.registry.leave(thread, token)
            call.fail(error)
            raise
        call.registry.leave(thread, token)
        return follow(call, result)

    return profiled


def _wrap_coroutine(function: Function, name: str) -> Function:
    begin, follow, run_in_slices = begin_call, streams.follow, streams.run_in_slices
    is_native = inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_COROUTINE

    async def profiled(*args: Any, **kwargs: Any) -> Any:
        call = begin(name)
        try:
            awaitable = function(*args, **kwargs)
            result = await run_in_slices(call, awaitable if is_native else awaitable.__await__())
        except BaseException as error:
            call.fail(error)
            raise
        return follow(call, result)

    return profiled
