"""One window of a loop: its timed steps, and then its detail."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from stepsight import markers
from stepsight.capture import ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.budget import SPENT
from stepsight.capture.model.recorder import ModelRecorder
from stepsight.session.detail import Detail
from stepsight.session.window import Window
from stepsight.system.messages import attempt_quietly

_NO_DETAIL = "Operators and shapes were not recorded: {}."
_PART_OF_DETAIL = "Operators and shapes were recorded for only a part of a step: {}."


class LoopWindow(Window):
    """A window whose steps come one after another. `steps` are the timed ones.

    Its driver tells it of each step, and closes it once `why_over` is set.

    Attributes:
        why_over: Why it needs no more steps, or None while it does.
    """

    def __init__(
        self, backend: Backend, steps: range, out_dir: Path, facts: Mapping[str, object], model: ModelRecorder
    ) -> None:
        self.why_over: str | None = None
        self.model = model
        self._detail = Detail(backend, model)
        super().__init__(backend, steps, out_dir, facts)
        ranges.listener = self._detail.on_range
        with self._stopping_on_failure():
            self._sample_lines()
            self.begin_step(steps.start)

    @property
    def awaits_detail(self) -> bool:
        return self._detail.is_due

    @property
    def lost_its_step(self) -> bool:
        """Whether the budget stopped the recording inside this timed step."""
        return self.backend.full and not self.awaits_detail

    def begin_step(self, number: int) -> None:
        self.resume()
        if self.awaits_detail:
            self._detail.begin_step()
        elif number == self.steps[-1]:
            self.model.begin_last_timed_step()

    def end_step(self, number: int) -> None:
        """Call once the step's range has closed."""
        self.model.stop_following()
        self.model.batches.end_step(is_timed=not self.awaits_detail)
        if self.awaits_detail:
            self._detail.end_step(is_whole=True)
            if self.backend.full:
                if self._detail.steps == 1:
                    ranges.mark(markers.DETAIL_CUT)
                    self.notes.append(_PART_OF_DETAIL.format(SPENT))
                self.why_over = SPENT
            elif self._detail.is_complete:
                self.why_over = "it was complete"
            return
        self.whole_steps += 1
        has_room = self.backend.end_timed_step()
        if number + 1 < self.steps.stop:
            self.why_over = None if has_room else SPENT
        elif not self.backend.has_detail:
            self.why_over = "a step was cut short"
        else:
            self._mark_end()
            self.why_over = self.backend.prepare_detail()
            self._detail.is_due = self.why_over is None

    def abandon_step(self, *, ran: bool) -> None:
        """Call before the range closes of a step that was cut short (`ran`), or that found no batch."""
        self.model.stop_following()
        self.model.batches.drop_step()
        if self.awaits_detail:
            self._detail.end_step(is_whole=False)
            return
        if ran:
            self.cut_steps += 1
        if self.backend.full:
            ranges.mark(markers.SPENT)
            self.why_over = SPENT

    def close(self, why: str) -> Recorded | None:
        if self.backend.has_detail and not self._detail.steps:
            self.notes.append(_NO_DETAIL.format(why))
        return super().close(why)

    def _stop(self) -> Recorded | None:
        ranges.listener = None
        with attempt_quietly("stop following the model"):
            self.model.stop_following()
        with attempt_quietly("end the window's detail"):
            self._detail.stop_recording()
        self.notes += self.model.notes
        return super()._stop()

    def _mark_job(self) -> None:
        self.model.mark_layers()
        self.job_facts = self.model.facts() | self.job_facts  # What the front end says comes first.
        super()._mark_job()
