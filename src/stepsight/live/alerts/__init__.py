"""Alerts for a run that stalls or turns slow, which the option `alert_after_s` asks for."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter

from stepsight.config.settings import Settings
from stepsight.live.alerts.alert import Alert
from stepsight.live.alerts.slowdown import Slowdown
from stepsight.live.alerts.standstill import Standstill
from stepsight.live.run.laps import BETWEEN, DATA, GC, STEPS, Lap
from stepsight.live.run.ledger import Ledger

_DEFAULT_SLOW_FACTOR = 1.5


class Alerts:
    """Takes what the job does, and sends at most one alert with each title in `cooldown_s`.

    One thread at a time may call `add_lap`, `add_call` and `add_look`. They only take notes, and `send_due` sends.
    """

    def __init__(
        self, settings: Settings, after_s: float, *, send: Callable[[Alert], None], is_analysing: Callable[[], bool]
    ) -> None:
        """`is_analysing` says whether a window's analysis is running, which can take CPU time from the job."""
        self._send, self._is_analysing, self._cooldown_s = send, is_analysing, settings.cooldown_s
        factor = settings.slow_factor or _DEFAULT_SLOW_FACTOR
        self._slowdowns: defaultdict[str | None, Slowdown] = defaultdict(lambda: Slowdown(after_s, factor))
        self._standstill = Standstill(after_s)
        self._due: deque[Alert] = deque()
        self._quiet_until: dict[str, float] = {}  # By title.

    def add_lap(self, lap: Lap) -> None:
        """A loop's step that has ended."""
        if lap.number is None or lap.is_first or lap.is_profiled or self._is_analysing():
            return
        slowdown = self._slowdowns[None]
        seconds = {STEPS: lap.spent(STEPS, BETWEEN), DATA: lap.spent(DATA), GC: lap.spent(GC)}
        slowdown.add(lap.began, lap.number, seconds, lap.main_line(STEPS, BETWEEN, DATA))
        self._offer(slowdown, slowdown.alert("step", "Steps"))

    def add_call(self, handler: str, number: int, seconds: float) -> None:
        """A server's unprofiled call that has ended. Each handler is judged by itself."""
        if not self._is_analysing():
            slowdown = self._slowdowns[handler]
            slowdown.add(perf_counter(), number, {STEPS: seconds}, None)
            self._offer(slowdown, slowdown.alert("call", f"Calls of {handler}"))

    def add_look(self, now: float, ledger: Ledger, line: str | None) -> None:
        """What a loop is doing at this moment."""
        self._standstill.add(now, ledger.open_laps[-1], ledger.current_use(), ledger.steps)
        self._offer(self._standstill, self._standstill.alert(line, self._slowdowns[None].usual_s))

    def send_due(self) -> None:
        while self._due:
            self._send(self._due.popleft())

    def _offer(self, source: Slowdown | Standstill, alert: Alert | None) -> None:
        """An alert that has to wait is offered again for as long as its trouble lasts."""
        if alert is not None and (now := perf_counter()) >= self._quiet_until.get(alert.title, -math.inf):
            self._quiet_until[alert.title] = now + self._cooldown_s
            source.is_reported = True
            self._due.append(alert)
