"""One window of calls. They count from the moment that recording has started, and no call waits for its edges."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.session.calls.call import Board
from stepsight.session.window import Recording
from stepsight.system.messages import attempt_quietly


class CallWindow(Recording):
    def __init__(self, backend: Backend, wanted: range, out_dir: Path, board: Board, **facts: object) -> None:
        """The window holds as many calls as `wanted`, from the first that finds recording on."""
        self._board = board
        self._ended: deque[int] = deque()
        device.drain()
        super().__init__(backend, wanted, out_dir, stage=markers.SERVING)
        with self._stopping_on_failure():
            self._begin_calls(len(wanted), facts)
        self.opened_at = time.monotonic()

    def _begin_calls(self, count: int, facts: dict[str, object]) -> None:
        board = self._board
        board.quiet_until, board.ended = 0, self._ended
        for number in list(board.open):
            ranges.mark(markers.EARLIER, number)
        for thread in threading.enumerate():
            if thread.ident in board.busy:
                ranges.mark(markers.BUSY_THREAD, thread.native_id)
        first = board.next_number()
        with suppress(KeyError):
            board.waiting.remove(first - 1)
            first -= 1
        self.steps = range(first, first + count)
        ranges.mark(markers.facts_mark(markers.CALLS, first=first, count=count, pid=os.getpid(), **facts))

    def is_complete(self) -> bool:
        while self._ended:
            self.whole_steps += self._ended.popleft() in self.steps
        return self.whole_steps >= len(self.steps)

    def close(self, why: str) -> Recorded | None:
        self._board.ended = None
        with attempt_quietly("count the window's calls"):
            if not self.is_complete():
                begun = range(self.steps.start, min(self._board.next_number(), self.steps.stop))
                self.cut_steps = len(begun) - self.whole_steps
                self.notes.append(f"{self.whole_steps} of {len(self.steps)} calls had ended when {why}.")
        recorded = self.stop()
        if recorded is not None and recorded.steps is not None:
            recorded.steps |= {"first": self.steps.start, "count": None}
            recorded.notes.append("ncu measures launches of any call, and stalls them all, so latency is not given.")
        return recorded

    def stop(self) -> Recorded | None:
        self._board.ended = None
        return super().stop()

    def _name(self) -> str:
        return f"pid{os.getpid()}"

    def _settle(self) -> None:
        device.drain()
