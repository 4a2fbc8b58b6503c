"""Knowing a framework's objects by their classes, without importing the framework, which can come as two packages."""

from __future__ import annotations


def is_a(thing: object, class_name: str) -> bool:
    """Like `isinstance`, but by the name of the class."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def with_subclasses(kind: type) -> list[type]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind, *(each for subclass in subclasses for each in with_subclasses(subclass))]
