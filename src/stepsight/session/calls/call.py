"""The calls of a server's process. This code runs in every request, so it takes no lock."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar, Token
from threading import get_ident
from time import perf_counter
from typing import Any, ClassVar

from stepsight import markers
from stepsight.capture import ranges
from stepsight.system.messages import log_failure

_KEPT_DURATIONS = 2000

current_call: ContextVar[int | None] = ContextVar("stepsight_call", default=None)  # Its number.


class CallRegistry:
    """What the calls of a process share with the thread that records them. Any thread may use it.

    A call's code runs in slices, each from `enter` to `leave`. A coroutine or a stream has many, on any threads.

    Attributes:
        notify: Is given a call's number, with True as it begins and with False as it ends.
        notify_from: The first call for which `notify` is needed.
        open: The calls that have begun and not ended.
        busy_threads: Each thread's id, once for each slice that it is in.
        waiting: A call that waits for recording to start, until it or the window takes it out.
        durations: The handlers and seconds of whole, unprofiled calls.
        ended_in_window: The calls that have ended in the open window, or None while no window is open.
        nvtx: stepsight's domain, where a tool listens to it.
    """

    current: ClassVar[CallRegistry]

    def __init__(self, notify: Callable[[int, bool], None]) -> None:
        self.notify = notify
        self.notify_from = 0
        self.numbers = itertools.count()
        self.open: set[int] = set()
        self.busy_threads: list[int] = []
        self.waiting: set[int] = set()
        self.durations: deque[tuple[str, float]] = deque(maxlen=_KEPT_DURATIONS)
        self.ended_in_window: deque[int] | None = None
        self.nvtx: Any = None

    def next_number(self) -> int:
        """`itertools.count` needs no lock, but has no other way to be read without being advanced."""
        return int(repr(self.numbers).removeprefix("count(").removesuffix(")"))

    def enter(self, number: int) -> tuple[int, Token[int | None]]:
        """Begin a slice of a call on this thread, and return what `leave` takes."""
        self.busy_threads.append(thread := get_ident())
        if self.ended_in_window is not None:
            self._mark_slice(thread, number)
        return thread, current_call.set(number)

    def leave(self, thread: int, token: Token[int | None]) -> None:
        if self.ended_in_window is not None:
            self._mark_slice(thread, None)
        self.busy_threads.remove(thread)
        current_call.reset(token)

    def _mark_slice(self, thread: int, number: int | None) -> None:
        """Only a thread's outermost slice is marked."""
        if self.busy_threads.count(thread) == 1:
            _mark(markers.RUNS, number)


CallRegistry.current = CallRegistry(lambda number, begins: None)


class Call:
    """One call of a handler, from `begin_call` to `end`.

    One that is made directly stands for code that works for another call, and can't end that call.
    """

    __slots__ = ("_began", "_handler", "_range", "_to_end", "number", "registry", "streaming")

    def __init__(self, registry: CallRegistry, number: int) -> None:
        self.registry, self.number = registry, number
        self.streaming = True  # Only the call itself marks its first chunk.
        self._to_end = False

    def begin(self, handler: str) -> None:
        registry, number = self.registry, self.number
        self._to_end, self.streaming, self._handler = True, False, handler
        self._range = self._began = None
        if number >= registry.notify_from:
            registry.notify(number, True)
        registry.open.add(number)  # Before the window is looked for, so that it sees the call in one way or the other.
        if (nvtx := registry.nvtx) is not None:
            try:
                self._range = nvtx.start_range(nvtx.get_event_attributes(markers.STEP, None, None, number))
            except Exception as error:
                log_failure("begin a call's NVTX range", error)
        if registry.ended_in_window is not None:
            _mark(f"{markers.CALL} {handler}", number)
        else:
            self._began = perf_counter()

    def mark_first_chunk(self) -> None:
        self.streaming = True
        if self.registry.ended_in_window is not None:
            _mark(markers.FIRST_CHUNK, self.number)

    def end(self, outcome: str = markers.DONE) -> None:
        if not self._to_end:
            return
        self._to_end = False
        registry, number = self.registry, self.number
        registry.open.discard(number)
        if (ended := registry.ended_in_window) is not None:
            _mark(outcome, number)
            ended.append(number)
        elif self._began is not None and outcome is markers.DONE:
            registry.durations.append((self._handler, perf_counter() - self._began))
        if self._range is not None:
            try:
                registry.nvtx.end_range(self._range)
            except Exception as error:
                log_failure("end a call's NVTX range", error)
        if number >= registry.notify_from:
            registry.notify(number, False)

    def fail(self, error: BaseException) -> None:
        self.end(markers.FAILED if isinstance(error, Exception) else markers.CANCELLED)


def begin_call(handler: str) -> Call:
    """A handler that is called inside another call is a part of that call."""
    registry = CallRegistry.current
    if (outer := current_call.get()) in registry.open:
        return Call(registry, outer)
    call = Call(registry, next(registry.numbers))
    call.begin(handler)
    return call


def _mark(text: str, number: int | None) -> None:
    try:
        ranges.mark(text, number)
    except Exception as error:
        log_failure("mark a call", error)
