"""What wrappers of async code need, without importing asyncio."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator
from typing import Any


def running_loop() -> Any:
    """The event loop that is running on this thread, or None."""
    events = sys.modules.get("asyncio.events")
    return None if events is None else events._get_running_loop()


def first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start a wrapped generator unseen by the event loop, which would close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
