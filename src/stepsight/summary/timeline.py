"""One typical step, span by span."""

from __future__ import annotations

from msgspec import Struct


class Timeline(Struct):
    length_ms: float
