"""The front end for a script that marks no steps. `stepsight run` starts it.

It does nothing, and loads little, until the job makes an optimizer.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from stepsight.frontends.auto.hooks import hooks
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import Warner

if TYPE_CHECKING:
    from stepsight.frontends.auto.driver import ScriptDriver

_driver: ScriptDriver | None = None
_is_wanted = True


def start() -> None:
    """Call once torch has been imported."""
    kind = sys.modules["torch"].optim.Optimizer
    initialize, warner = kind.__init__, Warner()

    @functools.wraps(initialize)
    def initialize_and_follow(*args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        if not sys.modules["torch"].compiler.is_compiling():
            with warner.attempt("look for the job's steps"):
                _follow_optimizers()

    kind.__init__ = initialize_and_follow


def stand_down() -> None:
    """Call when another front end will mark this process's steps."""
    global _driver, _is_wanted
    driver, _driver, _is_wanted = _driver, None, False
    if driver is not None:
        driver.stand_down()


def _follow_optimizers() -> None:
    global _driver
    hooks.forget_failed_update()
    if _is_wanted and _driver is None:
        from stepsight.frontends.auto.driver import ScriptDriver

        _driver = ScriptDriver()


def _leave_to_parent() -> None:
    """A forked child is followed once it makes an optimizer of its own."""
    global _driver
    _driver = None


in_forked_children(_leave_to_parent)
