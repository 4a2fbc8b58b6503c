"""What starts a window outside the schedule: `arm()`, `stepsight trigger`, and steps that have turned slow."""

from __future__ import annotations

import sys
import time
from collections import defaultdict, deque
from statistics import median

from stepsight.config.settings import Settings
from stepsight.session.inbox import Inbox
from stepsight.system.messages import Warner

_LOOK_EVERY_S = 0.1
_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 10


class Pace:
    """Step times in blocks, so that one slow step is no change of pace."""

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
    def __init__(self, settings: Settings, block: int) -> None:
        """The pace is judged after every `block` steps."""
        self.reason: str | None = None  # Why a window is wanted, as a sentence for its notes.
        self.pace_changed = False  # Whether that is why. Earlier steps are then no baseline for the window.
        self._settings, self._block = settings, block
        self._inbox: Inbox | None = None
        self.look_at = self._calm_until = 0.0
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)

    def listen(self, warner: Warner) -> None:
        if sys.platform == "linux":
            with warner.attempt("listen for `stepsight trigger`"):
                self._inbox = Inbox.shared()

    def stop_listening(self) -> None:
        self._inbox = None

    def arm(self) -> None:
        self.reason, self.pace_changed = "arm() asked for this window.", False

    def look(self) -> None:
        if (now := time.monotonic()) >= self.look_at:
            self.look_at = now + _LOOK_EVERY_S
            if (inbox := self._inbox) is not None and inbox.take():
                self.reason, self.pace_changed = "`stepsight trigger` asked for this window.", False

    def take(self) -> str | None:
        reason, self.reason = self.reason, None
        return reason

    def timed(self, what: str, seconds: float) -> None:
        """Give each unprofiled step. `what` names the steps that are alike, in the plural."""
        if (factor := self._settings.slow_factor) is None:
            return
        pace = self._paces[what]
        pace.block.append(seconds)
        if len(pace.block) >= self._block and (compared := pace.close_block()):
            now, usual = compared
            if now > factor * usual and time.monotonic() >= self._calm_until:
                self._calm_until = time.monotonic() + self._settings.cooldown_s
                self.pace_changed = True
                self.reason = f"This window opened because {what} slowed from {usual * 1e3:.2f} to {now * 1e3:.2f} ms."
