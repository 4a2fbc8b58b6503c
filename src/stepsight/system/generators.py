"""What wrappers of async code need, without importing asyncio."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator
from typing import Any


def running_loop() -> Any:
    asyncio = sys.modules.get("asyncio.events")
    return asyncio and asyncio._get_running_loop()


def _leave_alone(generator: object) -> None:
    pass


def first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start a wrapped generator unseen by the event loop, which would close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, _leave_alone)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
