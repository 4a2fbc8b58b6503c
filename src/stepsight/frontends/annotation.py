"""`annotate`: the user's own phases."""

from __future__ import annotations

import functools
import sys
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import nullcontext
from threading import get_ident
from types import FrameType
from typing import Any, ClassVar, TypeVar, cast

from stepsight import markers
from stepsight.capture import ranges
from stepsight.errors import SettingsError
from stepsight.live.run.annotations import note_annotation
from stepsight.session.calls.call import CallRegistry, current_call
from stepsight.system.generators import first_step, running_loop
from stepsight.system.messages import attempt_quietly
from stepsight.system.switches import disabled

_F = TypeVar("_F", bound=Callable[..., Any])
_CAN_SUSPEND = 0x20 | 0x80 | 0x200  # The code flags of generators, coroutines and async generators.


def _compiling() -> bool:
    """torch.compile traces this too, so it is written in what every version of that can follow."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    if "torch.compiler" in sys.modules and "is_compiling" in torch.compiler.__all__:
        return bool(torch.compiler.is_compiling())
    return bool(torch._dynamo.external_utils.is_compiling())  # Before torch 2.3.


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


def _owner() -> int:
    return get_ident() if (call := current_call.get()) is None else call


def _is_helper_thread(calls: CallRegistry, frame: FrameType) -> bool:
    """Whether a call has handed this thread some work, as by asyncio.to_thread, and keeps it for the whole block."""
    if get_ident() in calls.busy_threads or frame.f_code.co_flags & _CAN_SUSPEND:
        return False
    return running_loop() is None


class _Block:
    """One open use of an annotation, by a call or else by a thread."""

    def __init__(self) -> None:
        self.owner = _owner()
        self.range: ranges.Range | None = None
        self.leave: Callable[[], None] | None = None


class Annotation:
    """What `annotate` returns: a context manager and a decorator. Any thread may use it.

    Attributes:
        phases: The built-in phases that the process has annotated itself. No front end need find those.
    """

    phases: ClassVar[set[str]] = set()

    def __init__(self, name: str) -> None:
        self.name = name
        self._open: list[_Block] = []  # One instance can be open in several calls and threads at once.

    def __enter__(self) -> None:
        if _compiling():
            return
        calls, block = CallRegistry.current, _Block()
        with attempt_quietly("begin a phase"):
            if self.name in markers.PHASES:
                self.phases.add(self.name)
            call = number if (number := current_call.get()) in calls.open else None
            if call is not None and _is_helper_thread(calls, sys._getframe(1)):
                block.leave = functools.partial(calls.leave, *calls.enter(call))
            block.range = None if disabled() else ranges.begin(self.name, call)
            note_annotation(self.name, begins=True)
        self._open.append(block)

    def __exit__(self, *exception: object) -> None:
        if _compiling():
            return
        with attempt_quietly("end a phase"):
            blocks, owner = self._open[::-1], _owner()
            block = next((each for each in blocks if each.owner == owner), blocks[0])
            self._open.remove(block)
            ranges.end(block.range)
            if block.leave is not None:
                block.leave()
            note_annotation(self.name, begins=False)

    def __call__(self, function: _F) -> _F:
        """Wrap a function in one of the same kind, so that the range lasts as long as its body runs."""
        import inspect  # It would be a quarter of `import stepsight`.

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
                step = first_step(inner)
                while True:  # What `yield from` would do, if async generators had it.
                    try:
                        item = await step
                    except StopAsyncIteration:
                        return
                    try:
                        step = inner.asend((yield item))
                    except GeneratorExit:
                        await inner.aclose()
                        raise
                    except BaseException as error:
                        step = inner.athrow(error)

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(_F, functools.wraps(function)(wrapper))
