"""The ranges that mark a loop's current step and its phase."""

from __future__ import annotations

from stepsight import markers
from stepsight.capture import ranges


class StepRanges:
    """Knows whether a step is open, and its phase. It opens ranges for them only in a step that a tool records."""

    def __init__(self) -> None:
        self.in_step = False
        self.phase: str | None = None
        self._step_range: ranges.Range | None = None
        self._phase_range: ranges.Range | None = None

    def begin_step(self, number: int, *, marked: bool) -> None:
        if marked:
            self._step_range = ranges.begin(markers.STEP, number)
        self.in_step = True

    def set_phase(self, name: str | None) -> None:
        """The built-in phases never overlap: each ends the one before."""
        if not self.in_step or name == self.phase:
            return
        previous, self._phase_range, self.phase = self._phase_range, None, name
        if self._step_range is not None:
            ranges.end(previous)
            if name is not None:
                self._phase_range = ranges.begin(name)

    def end_step(self) -> None:
        phase_range, step_range = self._phase_range, self._step_range
        self._phase_range = self._step_range = self.phase = None
        self.in_step = False
        if step_range is not None:
            ranges.end(phase_range)
            ranges.end(step_range)

    def abandon_step(self, mark: str) -> None:
        """End the step, with a mark inside it that tells the analysis not to count it."""
        try:
            ranges.mark(mark)
        finally:
            self.end_step()
