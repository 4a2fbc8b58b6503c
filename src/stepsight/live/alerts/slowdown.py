"""`Slowdown`: notices steps that have turned slow, and stay so."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from statistics import median

from stepsight.live.alerts.alert import SLOW, Alert
from stepsight.live.run.laps import DATA, GC, STEPS
from stepsight.summary.formats import as_ms

_SLOW_BLOCKS = 4  # In a row, so that a stall or two is no slowdown.
_FEWEST_STEPS = 5  # In a block.
_FEWEST_USUAL_BLOCKS, _MOST_USUAL_BLOCKS = 3, 100
_LEAST_RISE_S = 0.001
_CAUSES = {DATA: "waiting for data", GC: "Python's garbage collector", STEPS: "the step's own work"}


class _Block:
    """Some consecutive steps. Where the CPU runs ahead of the GPU, only their mean is the job's pace."""

    def __init__(self, began: float, first_step: int) -> None:
        self.began, self.first_step, self.last_step, self.steps = began, first_step, first_step, 0
        self.seconds: defaultdict[str, float] = defaultdict(float)  # By use.
        self.lines: Counter[str] = Counter()

    def mean_s(self, use: str | None = None) -> float:
        return (sum(self.seconds.values()) if use is None else self.seconds[use]) / self.steps


class Slowdown:
    """Compares the latest steps with the run's early ones, so that a gradual slowdown shows too.

    Attributes:
        usual_s: The time of a usual step, once enough have run.
        is_reported: Set by the caller. It is cleared when the steps are fast again.
    """

    def __init__(self, after_s: float, factor: float) -> None:
        self.usual_s: float | None = None
        self.is_reported = False
        self._block_s, self._factor = after_s / _SLOW_BLOCKS, factor
        self._open: _Block | None = None
        self._usual: list[_Block] = []
        self._slow: deque[_Block] = deque(maxlen=_SLOW_BLOCKS)

    def add(self, now: float, step: int, seconds: Mapping[str, float], line: str | None) -> None:
        """`seconds` are the step's by use, and `line` is where it spent most of them."""
        block = self._open = self._open or _Block(now, step)
        block.last_step = step
        block.steps += 1
        for use, spent in seconds.items():
            block.seconds[use] += spent
        if line is not None:
            block.lines[line] += 1
        if block.steps >= _FEWEST_STEPS and now - block.began >= self._block_s:
            self._open = None
            self._judge(block)

    def alert(self, unit: str, subject: str) -> Alert | None:
        """`unit` is "step" or "call", and `subject` names them in the plural."""
        if self.is_reported or self.usual_s is None or len(self._slow) < _SLOW_BLOCKS:
            return None
        slow, now_s = self._slow, median(block.mean_s() for block in self._slow)
        text = (
            f"{subject} take {as_ms(now_s * 1e3)}, which is {now_s / self.usual_s:.1f} times the usual "
            f"{as_ms(self.usual_s * 1e3)}, from {unit} {slow[0].first_step} to {slow[-1].last_step}."
        )
        if unit == "step":
            cause = max(_CAUSES, key=self._rise_s)
            text += f" The largest rise, {as_ms(self._rise_s(cause) * 1e3)} per step, is in {_CAUSES[cause]}."
        if lines := sum((block.lines for block in slow), Counter[str]()):
            text += f" The job is most often at {lines.most_common(1)[0][0]}."
        return Alert(SLOW, text)

    def _judge(self, block: _Block) -> None:
        if self.usual_s and block.mean_s() >= max(self._factor * self.usual_s, self.usual_s + _LEAST_RISE_S):
            self._slow.append(block)
            return
        self._slow.clear()
        self.is_reported = False
        if len(self._usual) < _MOST_USUAL_BLOCKS:
            self._usual.append(block)
        if len(self._usual) >= _FEWEST_USUAL_BLOCKS:
            self.usual_s = median(each.mean_s() for each in self._usual)

    def _rise_s(self, use: str) -> float:
        return median(each.mean_s(use) for each in self._slow) - median(each.mean_s(use) for each in self._usual)
