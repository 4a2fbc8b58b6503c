"""Named ranges: always to NVTX, and to the in-process recorder while there is one.

They are start/end ranges, since push/pop ones belong to a thread and close the wrong range under asyncio.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from stepsight import markers

Closer = Callable[[], None]
Range = tuple[int | None, Closer | None]

# Set by a back end that can't see NVTX. It opens a range with the given label, and returns what closes it.
recorder: Callable[[str], Closer] | None = None
# Set by a window of steps. It is given each range's name, before the range opens.
listener: Callable[[str], None] | None = None


@cache
def _domain() -> Any:
    try:
        import nvtx
    except ImportError:  # It is installed on Linux alone.
        return None
    return nvtx.get_domain(markers.DOMAIN)


def attached_domain() -> Any:
    """stepsight's domain, or None where no tool listens to it."""
    domain = _domain()
    return None if type(domain).__name__ == "DummyDomain" else domain


def _attributes(name: str, number: int | None = None) -> Any:
    # NVTX keeps each distinct message for ever, so the step's number goes in the payload.
    return _domain().get_event_attributes(message=name, payload=number)


def begin(name: str, number: int | None = None) -> Range:
    domain, record, listen = _domain(), recorder, listener  # Another thread may take those two away.
    if listen is not None:
        listen(name)
    return (
        None if domain is None else domain.start_range(_attributes(name, number)),
        None if record is None else record(markers.to_label(name, number)),
    )


def end(opened: Range | None) -> None:
    if opened is None:
        return
    nvtx_id, close = opened
    if close is not None:
        close()
    if nvtx_id is not None:
        _domain().end_range(nvtx_id)


def mark(text: str, number: int | None = None) -> None:
    if _domain() is not None:
        _domain().mark(_attributes(text, number))
    if (record := recorder) is not None:
        record(markers.to_label(text, number))()


def mark_line(line: str, late_ns: int) -> None:
    mark(f"{markers.LINE} {line}", late_ns)
