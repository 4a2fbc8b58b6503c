"""The calls of a process. This runs in every request, so it takes no lock."""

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

NEVER = 2**62
_KEPT_DURATIONS = 2000


class Board:
    """What the calls of a process share with the thread that records them.

    A call's code runs in slices, from `enter` to `leave`. A coroutine or a stream has many, on any threads.
    """

    current: ClassVar[Board]
    context: ClassVar[ContextVar[int | None]] = ContextVar("stepsight_call", default=None)  # The call's number.

    def __init__(self, attend: Callable[[int, bool], None]) -> None:
        self.attend = attend  # Given a call's number: with True as it begins, and with False as it ends.
        self.attend_from = 0  # The first call for which that is needed.
        self.quiet_until = 0  # Calls before this one need no attention, no marks and no NVTX range.
        self.numbers = itertools.count()
        self.open: set[int] = set()
        self.busy: list[int] = []  # A thread stands here once for each slice that it is in.
        self.waiting: set[int] = set()  # A call that waits for recording to start, until either side takes it out.
        self.durations: deque[tuple[str, float]] = deque(maxlen=_KEPT_DURATIONS)  # Of whole, unprofiled calls.
        self.ended: deque[int] | None = None  # Set while a window is recorded.
        self.nvtx: Any = None  # The domain, where a tool listens to it.

    def next_number(self) -> int:
        """A counter has no other way to be read without being advanced."""
        return int(repr(self.numbers).removeprefix("count(").removesuffix(")"))

    def enter(self, number: int) -> tuple[int, Token[int | None]]:
        self.busy.append(thread := get_ident())
        if self.ended is not None:
            self.mark_slice(thread, number)
        return thread, self.context.set(number)

    def leave(self, thread: int, token: Token[int | None]) -> None:
        if self.ended is not None:
            self.mark_slice(thread, None)
        self.busy.remove(thread)
        self.context.reset(token)

    def mark_slice(self, thread: int, number: int | None) -> None:
        """Only a thread's outermost slice is marked."""
        if self.busy.count(thread) == 1:
            _mark(markers.RUNS, number)


Board.current = Board(lambda number, begins: None)


class Call:
    """Made with `owned=False`, it stands for code that works for a call, and neither begins nor ends it."""

    __slots__ = ("_began", "_handler", "_range", "board", "number", "owned", "streaming")

    def __init__(
        self, board: Board, number: int, owned: bool = True, handler: str = "", began: float | None = None
    ) -> None:
        self.board, self.number, self.owned = board, number, owned
        self.streaming = not owned
        self._handler, self._began = handler, began
        self._range = None

    def begin(self, handler: str) -> Call:
        board, number = self.board, self.number
        if number >= board.attend_from:
            board.attend(number, True)
        board.open.add(number)  # Before `ended` is read, so that a window sees the call in one way or the other.
        if (nvtx := board.nvtx) is not None:
            try:
                self._range = nvtx.start_range(nvtx.get_event_attributes(markers.STEP, None, None, number))
            except Exception as error:
                log_failure("begin a call's NVTX range", error)
        if board.ended is not None:
            _mark(f"{markers.CALL} {handler}", number)
        else:
            self._handler, self._began = handler, perf_counter()
        return self

    def chunk(self) -> None:
        self.streaming = True
        if self.board.ended is not None:
            _mark(markers.FIRST_CHUNK, self.number)

    def end(self, outcome: str = markers.DONE) -> None:
        if not self.owned:
            return
        self.owned = False
        board, number = self.board, self.number
        board.open.discard(number)
        if (ended := board.ended) is not None:
            _mark(outcome, number)
            ended.append(number)
        elif self._began is not None and outcome is markers.DONE:
            board.durations.append((self._handler, perf_counter() - self._began))
        if self._range is not None:
            try:
                board.nvtx.end_range(self._range)
            except Exception as error:
                log_failure("end a call's NVTX range", error)
        if number >= board.attend_from:
            board.attend(number, False)

    def fail(self, error: BaseException) -> None:
        self.end(markers.FAILED if isinstance(error, Exception) else markers.CANCELLED)


def begin_call(handler: str) -> Call:
    """A handler that another call calls is a part of that call."""
    board = Board.current
    if (outer := board.context.get()) in board.open:
        return Call(board, outer, False)
    return Call(board, next(board.numbers)).begin(handler)


def _mark(text: str, number: int | None) -> None:
    try:
        ranges.mark(text, number)
    except Exception as error:
        log_failure("mark a call", error)
