"""Standing in for one method of a framework's object, for a while."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Tap:
    """A subclass's `__call__` takes the method's place, and calls `original`."""

    def __init__(self, owner: Any, name: str) -> None:
        self.original = getattr(owner, name)
        self._owner, self._name = owner, name
        self._was_own = name in vars(owner)

    def install(self) -> None:
        setattr(self._owner, self._name, self)

    def remove(self) -> None:
        if self._was_own:
            setattr(self._owner, self._name, self.original)
        else:
            delattr(self._owner, self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer, as a spawned loader process may get, carries no tap."""
        return partial, (self.original,)


def install_all(taps: Iterable[Tap]) -> list[Tap]:
    """Install them all or, if one fails, none."""
    made = list(taps)
    with ExitStack() as undo:
        for tap in made:
            tap.install()
            undo.callback(tap.remove)
        undo.pop_all()
    return made
