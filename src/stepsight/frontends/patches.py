"""Standing in for one method of a framework's object, for a while."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any


class MethodPatch:
    """Replaces one method on one object. A subclass's `__call__` takes the method's place, and calls `original`."""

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
        """A copy of the Trainer, as a spawned loader process may get, carries no patch."""
        return partial, (self.original,)


def install_all(patches: Iterable[MethodPatch]) -> list[MethodPatch]:
    """Install them all or, if one fails, none. A generator's patch can go over one that it gave earlier."""
    made = []
    with ExitStack() as undo:
        for patch in patches:
            patch.install()
            made.append(patch)
            undo.callback(patch.remove)
        undo.pop_all()
    return made
