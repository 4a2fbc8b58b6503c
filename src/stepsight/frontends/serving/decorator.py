"""`profiled`: the front end for a server's handlers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from stepsight.config.launch import Launch
from stepsight.config.options import ServerOptions
from stepsight.config.settings import Settings, make_settings
from stepsight.config.signatures import show_options
from stepsight.errors import SettingsError
from stepsight.frontends.serving import process
from stepsight.frontends.serving.wrappers import wrap
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled

_F = TypeVar("_F", bound=Callable[..., Any])
_P = ParamSpec("_P")


class Profiled:
    """A decorator, for any number of handlers. It and they have these three members, which are the process's.

    Attributes:
        summaries: The latest windows that have been summarized.
    """

    arm = staticmethod(process.arm)
    close = staticmethod(process.close)
    summaries = process.summaries

    def __init__(self, settings: Settings, has_options: bool) -> None:
        """`has_options` says that the script gave other options than the defaults."""
        self._settings, self._has_options = settings, has_options
        if not disabled():
            with Warner().attempt("set up profiling"):
                process.configure(settings, has_options)
                Launch.read().replies.reached("handler")

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle can take a handler, and this with it, to a process in which its decorator never ran."""
        return Profiled, (self._settings, self._has_options)

    def __call__(self, function: _F) -> _F:
        given: Any = function
        if isinstance(given, staticmethod | classmethod):
            return type(given)(self(given.__func__))  # type: ignore[return-value]
        if isinstance(given, type) or not callable(given):
            raise SettingsError(
                f"profiled takes a function or a method, not {given!r}. Give options by name, as in "
                "@stepsight.profiled(skip=100, count=20)."
            )
        if not disabled():
            with Warner().attempt("wrap a handler"):
                given = wrap(given, _name(given))
        if hasattr(given, "__code__"):
            vars(given).update(arm=self.arm, close=self.close, summaries=self.summaries, stepsight_options=self)
        return given  # type: ignore[no-any-return]


class _ProfiledType(Protocol[_P]):
    """The two ways to call `profiled`, for type checkers and editors."""

    @overload
    def __call__(self, function: _F, /, *args: _P.args, **kwargs: _P.kwargs) -> _F: ...
    @overload
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Profiled: ...


def _takes_options(options_class: Callable[_P, ServerOptions]) -> Callable[[Any], _ProfiledType[_P]]:
    def decorate(function: Any) -> Any:
        show_options(function, options_class, positional=False)
        return function

    return decorate


@_takes_options(ServerOptions)
def profiled(function: Callable[..., Any] | None = None, /, **given: Any) -> Any:
    """Make each call of a function, coroutine or generator a step. A streamed response lasts to its last chunk.

    A process's handlers share one count of calls and one capture. In `trackers`, "wandb" starts a run where none is
    active, in one group with the other workers' runs.
    """
    options = ServerOptions(**given)
    decorator = Profiled(make_settings(options), has_options=options != ServerOptions())
    return decorator if function is None else decorator(function)


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    return name.rpartition("<locals>.")[2]
