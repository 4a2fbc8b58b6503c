"""`profiled`: the front end for a server's handlers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from stepsight.config.ranks import RanksOption
from stepsight.config.settings import DEFAULTS, Settings, front_end_settings
from stepsight.errors import SettingsError
from stepsight.frontends.serving import process
from stepsight.frontends.serving.wrappers import wrap
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled

_F = TypeVar("_F", bound=Callable[..., Any])


class Profiled:
    """A decorator, for any number of handlers. It and they have these three members, which are the process's.

    Attributes:
        summaries: The latest windows that have been summarized.
    """

    arm = staticmethod(process.arm)
    close = staticmethod(process.close)
    summaries = process.summaries

    def __init__(self, settings: Settings, chosen: bool) -> None:
        """`chosen` says that the settings are not merely the defaults."""
        self._settings, self._chosen = settings, chosen
        if not disabled():
            with Warner().attempt("set up profiling"):
                process.configure(settings, chosen)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle can take a handler, and this with it, to a process in which its decorator never ran."""
        return Profiled, (self._settings, self._chosen)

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


@overload
def profiled(function: _F, /, **options: Any) -> _F: ...
@overload
def profiled(**options: Any) -> Profiled: ...
def profiled(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    skip: int | None = 20,
    count: int = 5,
    every: int | None = None,
    out_dir: str | os.PathLike[str] | None = None,
    trackers: Iterable[Any] | None = None,
    tool: str | None = None,
    upload_raw: bool = False,
    launch_skip: int | None = None,
    launch_count: int | None = None,
    kernel: str | None = None,
    slow_factor: float | None = None,
    cooldown_s: float = DEFAULTS.cooldown_s,
    max_disk_gb: float | None = DEFAULTS.max_disk_gb,
    time_limit_s: float = DEFAULTS.time_limit_s,
    live_interval_s: float | None = DEFAULTS.live_interval_s,
    dcgm_url: str | None = None,
    prometheus: bool | int | str | None = None,
    ranks: RanksOption = None,
) -> Any:
    """Make each call of a function, coroutine or generator a step. A streamed response lasts to its last chunk.

    A process's handlers share one count of calls and one capture. The arguments are those of `stepsight.Profiler`, and:

    Args:
        trackers: Here "wandb" starts a run where none is active, in one group with the other workers' runs.
        time_limit_s: A window closes after so long, with the calls that have ended.
        ranks: Only these ranks of torch.distributed record, each with a summary of its own. By default, all do.
    """
    options = dict(locals())
    chosen = any(options[name] != default for name, default in _NOT_CHOSEN.items())
    decorator = Profiled(front_end_settings(options), chosen)
    return decorator if function is None else decorator(function)


_NOT_CHOSEN: dict[str, Any] = profiled.__kwdefaults__ or {}


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    return name.rpartition("<locals>.")[2]
