"""A window's detail: about one step after the timed ones, in which operators and layers are recorded."""

from __future__ import annotations

import threading

from stepsight import markers
from stepsight.capture import ranges
from stepsight.capture.backend import Backend
from stepsight.capture.model.recorder import ModelRecorder

_MOST_STEPS = 64  # To wait for an optimizer step.


class Detail:
    """Decides which parts of the steps after the timed ones the back end records in detail.

    That is all of the first. Under gradient accumulation the timed steps can hold an optimizer step where this one
    doesn't, and then the next optimizer phase is recorded too.

    Attributes:
        is_due: Whether the timed steps are over, so that steps are now the detail's.
        steps: The number of those that have ended.
    """

    def __init__(self, backend: Backend, model: ModelRecorder) -> None:
        self._backend, self._model, self._thread = backend, model, threading.get_ident()
        self._range: ranges.Range | None = None  # While it records.
        self._lacks_optimizer = False
        self.is_due = False
        self.steps = 0

    @property
    def is_complete(self) -> bool:
        return self.steps >= (_MOST_STEPS if self._lacks_optimizer else 1)

    def on_range(self, name: str) -> None:
        """Call before each range opens, on any thread."""
        if name != markers.OPTIMIZER or threading.get_ident() != self._thread:
            return
        if not self.is_due:
            self._lacks_optimizer = True
        elif self._lacks_optimizer:
            self._lacks_optimizer = False
            self._record()

    def begin_step(self) -> None:
        if not self.steps:
            self._model.begin_detail()
            self._record()

    def end_step(self, *, is_whole: bool) -> None:
        if is_whole:
            self.steps += 1
        self.stop_recording()

    def stop_recording(self) -> None:
        opened, self._range = self._range, None
        if opened is not None:
            ranges.end(opened)
            self._backend.set_detail(False)

    def _record(self) -> None:
        if self._range is None and not self._backend.full:
            self._range = ranges.begin(markers.DETAIL)
            self._backend.set_detail(True)
