"""One window, from its start to its file."""

from __future__ import annotations

import itertools
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from stepsight import markers
from stepsight.capture import device, gpu_memory, ranges, triton
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.files import remove_fragments, remove_if_empty, writing_to
from stepsight.capture.line_sampler import LineSampler
from stepsight.capture.torch import cupti
from stepsight.errors import StepsightError
from stepsight.session.pauses import PauseRecorder
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import attempt_quietly

ANOTHER_WINDOW = "another stepsight window is open in this process, so this one is skipped."


class Window:
    """A recording of some steps by one back end. Making one starts the tool, and `close` stops it.

    Attributes:
        active: The open window. A process records one at a time, whichever session it belongs to.
        whole_steps: The steps that ran to their end in it. Its driver counts these, and `cut_steps`.
        job_facts: What is known of the job. They go into the capture as the window closes.
        shared_folder: The folder in which rank zero merges this window with other ranks', if it does.
    """

    active: ClassVar[Window | None] = None
    _claim: ClassVar[threading.Lock] = threading.Lock()
    shared_folder: Path | None = None

    def __init__(self, backend: Backend, steps: range, out_dir: Path, facts: Mapping[str, object]) -> None:
        """`facts` go into the capture, in the window's mark. The device must have been synchronized."""
        self.steps = steps
        self.whole_steps = self.cut_steps = 0
        self.paused_at: float | None = None
        self.notes: list[str] = []
        self.job_facts: dict[str, object] = {}
        self.backend = backend
        self._end_is_marked = False
        self._sampler: LineSampler | None = None
        self._pauses = PauseRecorder(facts)
        self._rank_facts = {name: facts[name] for name in ("rank", "world_size") if name in facts}
        self._folder = self._new_folder(out_dir, facts["stage"]) if backend.makes_file else out_dir
        try:
            with Window._claim:
                if Window.active is not None:
                    raise StepsightError(ANOTHER_WINDOW)
                Window.active = self
            backend.describe({"first": steps.start, "stage": facts["stage"], "global_step": facts.get("global_step")})
            backend.start(self._folder)
        except BaseException:
            self._release()
            self._remove_empty_folder()
            raise
        with self._stopping_on_failure():
            if backend.sees_gpu and device.in_use():
                cupti.Cupti.attached = True
            if backend.marks:
                self._pauses.start()
            self._mark(markers.window_mark(**facts))

    @property
    def has_steps(self) -> bool:
        return bool(self.whole_steps or self.cut_steps)

    def pause(self) -> None:
        if self.paused_at is None:
            self.paused_at = time.monotonic()
            ranges.mark(markers.PAUSE)
            device.synchronize()
            self.backend.set_paused(True)

    def resume(self) -> None:
        """The pause's own GPU work must not hold up the next step."""
        if self.paused_at is not None:
            self.paused_at = None
            device.synchronize()
            self.backend.set_paused(False)

    def close(self, why: str) -> Recorded | None:
        """`why` goes into the notes if some of the window's steps are missing."""
        if self.whole_steps < len(self.steps):
            self.notes.append(f"{self.whole_steps} of {len(self.steps)} {markers.CUT_SHORT}: {why}.")
        return self._stop()

    def leave_to_parent(self) -> None:
        """Called in a child that was forked inside the window."""
        self._pauses.leave_to_parent()
        self.backend.leave_to_parent()

    def _stop(self) -> Recorded | None:
        """Stop recording. A window with no step in it leaves nothing."""
        try:
            try:
                if self._sampler is not None:
                    self._sampler.stop()
                self._mark_end()
                if self.backend.marks:
                    with attempt_quietly("describe the job"):
                        self._mark_job()
                    triton.mark_kernels()
            finally:  # Even at Ctrl-C, which can come during the wait for the GPU.
                recorded = self.backend.stop()
        except Exception:
            self._remove_empty_folder()
            raise
        finally:
            self._release()
        if recorded is None:
            self._remove_empty_folder()
            return None
        remove_fragments(self._folder)
        if not self.has_steps:
            if recorded.writer is not None:
                recorded.writer.communicate(timeout=60)
            if recorded.raw is not None:
                recorded.raw.unlink(missing_ok=True)
            shutil.rmtree(self._folder)
            return None
        recorded.notes += self.notes
        if cupti.Cupti.attached and self.backend.why_cupti_stays:
            recorded.notes.append(cupti.stays_attached_note(self.backend.why_cupti_stays))
        if recorded.steps is not None and "count" in recorded.steps:
            recorded.steps["count"] = None if self.cut_steps else self.whole_steps
        return recorded

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """For the rest of a constructor, once the tool has started: if that raises, nobody else can stop it."""
        try:
            yield
        except BaseException:
            with attempt_quietly("stop a window that failed to open"):
                self._stop()
            raise

    def _sample_lines(self, threads: Iterable[int] | None = None) -> None:
        """Until the window closes, sample the line that these threads are on, or else this one."""
        if self.backend.add_line is not None:
            with attempt_quietly("sample the job's line"):
                self._sampler = LineSampler(self.backend.add_line, threads)

    def _mark(self, text: str) -> None:
        if self.backend.marks:
            ranges.mark(text)

    def _mark_end(self) -> None:
        """Mark the end of the steps that count, once, and wait for the GPU."""
        with attempt_quietly("mark the window's end"):  # After a CUDA fault, the capture is still worth keeping.
            self.resume()
            if not self._end_is_marked:
                self._end_is_marked = True
                if self._rank_facts:
                    self._mark(markers.facts_mark(markers.RANK, **self._rank_facts))
                self._mark(markers.WINDOW_END)
            self._wait_for_gpu()
        self._pauses.stop()

    def _mark_job(self) -> None:
        """Write what is known of the job by the window's end."""
        with attempt_quietly("read the GPU's memory"):
            self.job_facts |= gpu_memory.memory_facts() | self._pauses.facts()
        ranges.mark(markers.facts_mark(markers.JOB, **self.job_facts))
        self._pauses.mark()

    def _new_folder(self, out_dir: Path, stage: object) -> Path:
        return new_folder(out_dir, stage, self._name())

    def _name(self) -> str:
        return f"step{self.steps.start:06}"

    def _wait_for_gpu(self) -> None:
        device.synchronize()

    def _release(self) -> None:
        try:
            self._pauses.stop()
            self.backend.end_turn()
        finally:
            if Window.active is self:
                Window.active = None

    def _remove_empty_folder(self) -> None:
        if self.backend.makes_file:
            remove_fragments(self._folder)
            remove_if_empty(self._folder)


def new_folder(parent: Path, *parts: object) -> Path:
    name = "-".join(str(part) for part in (time.strftime("%Y%m%d-%H%M%S"), *parts) if part)
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def _leave_to_parent() -> None:
    """A window that is open at a fork goes on in the parent alone."""
    window, Window.active, Window._claim = Window.active, None, threading.Lock()
    ranges.recorder = ranges.listener = None
    cupti.Cupti.attached = False
    if window is not None:
        window.leave_to_parent()


in_forked_children(_leave_to_parent)
