"""`Books`: all that is known of one run, and the `Run` that it comes to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

from stepsight.live.run import trends
from stepsight.live.run.laps import BETWEEN, DATA, OWN, STEPS, Lap
from stepsight.live.run.ledger import Ledger
from stepsight.live.run.stalls import Stalls, part_of
from stepsight.summary.formats import as_duration
from stepsight.summary.run import Parts, Run, Stall

_STANDING_S = 1.0  # A shorter lap is not worth saying where the job is.


class Books:
    """They read no clock and start no thread, and their size is bounded. One thread at a time may use them.

    Attributes:
        ledger: Takes the job's events.
        on_gpu: Whether the job has started CUDA.
        line: Where the job was last seen, if that was in a long lap.
        on_lap: Gets each finished lap too.
    """

    def __init__(self, began: float, stage: str | None) -> None:
        self.ledger = Ledger(began, self._add_lap)
        self.on_gpu = False
        self.line: str | None = None
        self.on_lap: Callable[[Lap], None] | None = None
        self._began, self._stage = began, stage
        self._started = datetime.now().astimezone().isoformat(timespec="seconds")
        self._seconds: defaultdict[str, float] = defaultdict(float)  # Of the finished laps, by use.
        self._first_lap: Lap | None = None
        self._stalls = Stalls()
        self._step_ms = trends.Series()
        self._memory: defaultdict[str, trends.Series] = defaultdict(trends.Series)
        self._memory_read_at: int | None = None

    def add_memory(self, readings: dict[str, int]) -> None:
        """At most one reading counts for a step, so that a long validation or a hang doesn't fill the series."""
        lap = self.ledger.open_laps[-1]
        if lap.number is None or lap.is_first or lap.is_profiled or lap.number == self._memory_read_at:
            return
        self._memory_read_at = lap.number
        for name, size in readings.items():
            self._memory[name].add(lap.number, size)

    def report(self, global_step: int, *, finished: bool = False, error: str | None = None) -> Run | None:
        """Up to the time that the ledger has booked. None until a step has been completed."""
        laps, steps = self.ledger.open_laps, self.ledger.steps
        if not steps:
            return None
        first, last = self._first_lap or laps[0], laps[-1]
        causes = self._stalls.so_far(laps, self.on_gpu, finished)
        stalls = causes.worst(steps, self.on_gpu)
        blocks = self._step_ms.blocks(without=_stalled_ms(stalls))
        step_ms = trends.mean_of(blocks) if blocks else None
        warm_up_s = 0.0 if step_ms is None else max(first.spent(STEPS) - step_ms / 1e3, 0)
        found = [trends.drift(blocks), *(trends.creep(name, each.blocks()) for name, each in self._memory.items())]
        found_trends = [trend for trend in found if trend is not None]
        notes = [*map(trends.describe, found_trends), *causes.notes(steps, self.on_gpu)]
        lap_s = self.ledger.booked_until - last.began
        line = self.line if not finished and lap_s >= _STANDING_S else None
        if line is not None:
            notes.insert(0, f"Step {last.number} began {as_duration(lap_s)} ago, and the job is now at {line}.")
        return Run(
            stage=self._stage,
            started=self._started,
            finished=finished,
            error=error,
            wall_s=round(self.ledger.booked_until - self._began, 6),
            steps=steps,
            first_step=first.number or 0,
            last_step=last.number or 0,
            global_step=global_step,
            step_ms=None if step_ms is None else round(step_ms, 4),
            time=self._parts(warm_up_s),
            warm_up_s=round(warm_up_s, 6),
            stepsight_s=round(self._seconds[OWN] + sum(lap.spent(OWN) for lap in laps), 6),
            stalls=stalls,
            trends=found_trends,
            line=line,
            notes=notes,
        )

    def _add_lap(self, lap: Lap) -> None:
        seconds = lap.seconds
        for use in seconds:
            self._seconds[use] += seconds[use]
        if lap.is_first:
            self._first_lap = lap
        elif lap.number is not None and not lap.is_profiled:
            step_s = seconds[STEPS] + seconds[DATA] + (seconds[BETWEEN] if self.on_gpu else 0)
            self._step_ms.add(lap.number, step_s * 1e3)
        self._stalls.add(lap, self.on_gpu)
        if self.on_lap is not None:
            self.on_lap(lap)

    def _parts(self, warm_up_s: float) -> Parts:
        parts = defaultdict(float, {STEPS: -warm_up_s, "other": warm_up_s})
        for by_use in (self._seconds, *(lap.seconds for lap in self.ledger.open_laps)):
            for use, seconds in by_use.items():
                parts[part_of(use, self.on_gpu)] += seconds
        return Parts(**{name: round(seconds, 6) for name, seconds in parts.items()})


def _stalled_ms(stalls: list[Stall]) -> dict[int, float]:
    """What these stalls added to the step times, by step."""
    by_step: defaultdict[int, float] = defaultdict(float)
    for stall in stalls:
        if stall.part in (STEPS, DATA):
            by_step[stall.step] += stall.ms
    return by_step
