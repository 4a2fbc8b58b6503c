"""What starts a window outside the schedule: `arm()`, `stepsight trigger`, and steps that have turned slow."""

from __future__ import annotations

import sys
import time
from collections import defaultdict, deque
from statistics import median

from stepsight.config.settings import Settings
from stepsight.session.trigger_socket import TriggerSocket
from stepsight.system.messages import Warner

_POLL_EVERY_S = 0.1
_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 10


class _StepTimes:
    """Step times in blocks, so that one slow step is no slowdown."""

    def __init__(self) -> None:
        self.block: list[float] = []
        self.medians: deque[float] = deque(maxlen=_MOST_BLOCKS)

    def close_block(self) -> tuple[float, float] | None:
        """The block's median and that of the blocks before it, once there are enough."""
        now, self.block = median(self.block), []
        usual = median(self.medians) if len(self.medians) >= _FEWEST_BLOCKS else None
        self.medians.append(now)
        return None if usual is None else (now, usual)


class Triggers:
    """Collects requests for a window, until the driver takes them. Any thread can call `arm`.

    Attributes:
        reason: Why a window is wanted, as a sentence for its notes.
        baseline_limit: After a slowdown, the number of latest steps that are slow, and so fit for a baseline.
    """

    def __init__(self, settings: Settings, block_size: int) -> None:
        """A slowdown is looked for after every `block_size` steps."""
        self.reason: str | None = None
        self.baseline_limit: int | None = None
        self._settings, self._block_size = settings, block_size
        self._socket: TriggerSocket | None = None
        self.next_poll_at = self._cooldown_ends_at = 0.0
        self._step_times: defaultdict[str, _StepTimes] = defaultdict(_StepTimes)

    def listen(self, warner: Warner) -> None:
        if sys.platform == "linux":
            with warner.attempt("listen for `stepsight trigger`"):
                self._socket = TriggerSocket.shared()

    def stop_listening(self) -> None:
        self._socket = None

    def arm(self) -> None:
        self.reason, self.baseline_limit = "arm() asked for this window.", None

    def poll(self) -> None:
        if (now := time.monotonic()) >= self.next_poll_at:
            self.next_poll_at = now + _POLL_EVERY_S
            if (listener := self._socket) is not None and listener.take():
                self.reason, self.baseline_limit = "`stepsight trigger` asked for this window.", None

    def take(self) -> str | None:
        reason, self.reason = self.reason, None
        return reason

    def add_step_time(self, what: str, seconds: float) -> None:
        """Give each unprofiled step. `what` names the steps that are alike, in the plural."""
        if (factor := self._settings.slow_factor) is None:
            return
        times = self._step_times[what]
        times.block.append(seconds)
        if len(times.block) >= self._block_size and (compared := times.close_block()):
            now, usual = compared
            if now > factor * usual and time.monotonic() >= self._cooldown_ends_at:
                self._cooldown_ends_at = time.monotonic() + self._settings.cooldown_s
                self.baseline_limit = self._block_size
                self.reason = f"This window opened because {what} slowed from {usual * 1e3:.2f} to {now * 1e3:.2f} ms."
