"""Knowing a framework's object without importing the framework, which comes as two packages."""

from __future__ import annotations


def is_a(thing: object, class_name: str) -> bool:
    """Like `isinstance`, but by the name of the class."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
