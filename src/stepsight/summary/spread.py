"""How a window's steps differ from each other."""

from __future__ import annotations

from msgspec import Struct


class Spread(Struct):
    step_ms: list[float]
