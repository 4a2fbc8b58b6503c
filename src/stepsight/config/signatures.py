"""Reading the options' definitions, and giving a front end their signature and descriptions."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from stepsight.config.checks import Check

_P = ParamSpec("_P")
_Options = TypeVar("_Options")
_Self = TypeVar("_Self")

_DESCRIPTION = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Option:
    """What config/options.py says of one option."""

    name: str
    annotation: Any
    default: Any
    keyword_only: bool
    description: str
    check: Check

    def checked(self, value: Any, label: str | None = None) -> Any:
        """Return the value in its standard form, or raise a SettingsError that calls the option `label`."""
        if value is None and NoneType in get_args(self.annotation):
            return None
        return self.check(label or self.name, value)


@functools.cache
def list_options(options_class: Any) -> dict[str, Option]:
    docstrings = "\n".join(inspect.cleandoc(each.__doc__ or "") for each in options_class.__mro__)
    descriptions = {name: " ".join(text.split()) for name, text in _DESCRIPTION.findall(docstrings)}
    options = {}
    for field in fields(options_class):
        annotation, check = get_args(field.type)
        options[field.name] = Option(
            name=field.name,
            annotation=annotation,
            default=field.default,
            keyword_only=field.kw_only is True,
            description=descriptions.get(field.name, ""),  # `python -OO` drops docstrings.
            check=check,
        )
    return options


def show_options(function: Any, options_class: Any, *, positional: bool) -> None:
    """Make `help()`, `inspect` and LightningCLI see the options after a function's first parameter."""
    first, *_ = inspect.signature(function).parameters.values()
    parameters, docstring = [first], inspect.cleandoc(function.__doc__ or "") + "\n\nArgs:"
    for option in list_options(options_class).values():
        kind = first.POSITIONAL_OR_KEYWORD if positional and not option.keyword_only else first.KEYWORD_ONLY
        parameters.append(inspect.Parameter(option.name, kind, default=option.default, annotation=option.annotation))
        docstring += f"\n    {option.name}: {option.description}"
    function.__signature__, function.__doc__ = inspect.Signature(parameters), docstring


def takes_options(
    options_class: Callable[_P, _Options],
) -> Callable[[Callable[[_Self, _Options], None]], Callable[Concatenate[_Self, _P], None]]:
    """Decorate an `__init__(self, options)`, so that its callers give the options one by one."""

    def decorate(initialize: Callable[[_Self, _Options], None]) -> Callable[Concatenate[_Self, _P], None]:
        def __init__(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
            initialize(self, options_class(*args, **kwargs))

        __init__.__doc__ = initialize.__doc__
        show_options(__init__, options_class, positional=True)
        return __init__

    return decorate
