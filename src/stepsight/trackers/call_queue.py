"""Running calls on a thread, so that a slow or broken server never holds up the job."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from stepsight.system.messages import Warner


class CallQueue:
    """Runs calls in order on a daemon thread, which ends when none is left. Any thread may use it."""

    def __init__(self, keep_thread: bool = False) -> None:
        """With `keep_thread` the thread starts now and stays, so that no call ever runs on the caller's."""
        self._calls: deque[tuple[Callable[[], None], Warner, str]] = deque()  # The running one stays first.
        self._changed = threading.Condition()
        self._keep_thread = keep_thread
        self._timed_out_s = 0.0  # The longest wait that has timed out since the queue was last empty.
        if keep_thread:
            self._start_thread()

    def submit(self, call: Callable[[], None], warner: Warner, action: str) -> None:
        """If the call raises, `warner` says that `action` failed."""
        with self._changed:
            self._calls.append((call, warner, action))
            self._changed.notify_all()
            if self._keep_thread or len(self._calls) > 1:
                return
        try:
            self._start_thread()
        except RuntimeError:  # Some versions of Python start no thread in an exit handler.
            self._run()

    def wait(self, timeout_s: float) -> bool:
        """Say whether every call has ended. A wait that has timed out is not repeated while the queue is stuck."""
        with self._changed:
            if timeout_s > self._timed_out_s and not self._changed.wait_for(lambda: not self._calls, timeout_s):
                self._timed_out_s = timeout_s
            return not self._calls

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="stepsight-tracker", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls)
                call, warner, action = self._calls[0]
            with warner.attempt(action):
                call()
            with self._changed:
                self._calls.popleft()
                if not self._calls:
                    self._timed_out_s = 0
                    self._changed.notify_all()
                    if not self._keep_thread:
                        return
