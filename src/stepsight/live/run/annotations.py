"""The user's own phases that are parts of the wall clock. `import stepsight` loads this, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter

from stepsight.live.run.laps import Event, Moment
from stepsight.system.forks import in_forked_children

_EVENTS = {
    "data": (Event.FETCH, Event.FETCHED),
    "validation": (Event.VALIDATION, Event.VALIDATED),
    "checkpoint": (Event.CHECKPOINT, Event.CHECKPOINTED),
}

listeners: dict[Callable[[Moment], None], int] = {}  # Each clock's or meter's `note`, and the thread of its steps.
in_forked_children(listeners.clear)


def note_annotation(name: str, *, begins: bool) -> None:
    """What another thread does, such as writing a checkpoint in the background, doesn't hold the job up."""
    if name in _EVENTS:
        begin, end = _EVENTS[name]
        for note, thread in listeners.copy().items():
            if thread == get_ident():
                note((perf_counter(), begin if begins else end, 0))
