"""`annotate`: the user's own phases."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import nullcontext, suppress
from typing import Any, TypeVar, cast

from stepsight.capture import ranges
from stepsight.errors import SettingsError
from stepsight.settings import disabled

_F = TypeVar("_F", bound=Callable[..., Any])


def _compiling() -> bool:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


def annotate(name: str) -> Annotation:
    """A named phase, as a `with` block or a decorator. GPU work launched inside it is counted under its name.

    Inside code that torch.compile traces it does nothing, and the compiled graphs stay as they were.
    """
    if _compiling():
        # The one kind of block that the compiler can resume after a graph break. Any other would make it give up.
        return nullcontext()  # type: ignore[return-value]
    if not isinstance(name, str) or not name:
        raise SettingsError('annotate needs a name, as in @stepsight.annotate("decode").')
    return Annotation(name)


class Annotation:
    def __init__(self, name: str) -> None:
        self.name = name
        self._open: list[ranges.Range | None] = []

    def __enter__(self) -> None:
        if _compiling():
            return
        opened = None
        with suppress(Exception):
            opened = None if disabled() else ranges.begin(self.name)
        self._open.append(opened)

    def __exit__(self, *exception: object) -> None:
        if _compiling():
            return
        with suppress(Exception):
            ranges.end(self._open.pop())

    def __call__(self, function: _F) -> _F:
        """Wrap a function in one of the same kind, so that the range lasts as long as its body runs."""
        name = self.name

        def plain(*args: Any, **kwargs: Any) -> Any:
            with annotate(name):
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with annotate(name):
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with annotate(name):
                return (yield from function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with annotate(name):
                inner = function(*args, **kwargs)
                resume, value = inner.asend, None
                while True:  # What `yield from` would do, if async generators had it.
                    try:
                        item = await resume(value)
                    except StopAsyncIteration:
                        return
                    try:
                        resume, value = inner.asend, (yield item)
                    except GeneratorExit:
                        await inner.aclose()
                        raise
                    except BaseException as error:
                        resume, value = inner.athrow, error

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(_F, functools.wraps(function)(wrapper))
