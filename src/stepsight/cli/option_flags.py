"""The flags of `stepsight run` that override a script's options. They are made from config/options.py."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from stepsight.config.options import Options
from stepsight.config.settings import LIVE_OPTIONS, flag_name, read_variable, variable_for
from stepsight.config.signatures import Option, list_options

# Trackers can be objects, and `--tool` has a meaning and a default of its own.
_OPTIONS = {name: option for name, option in list_options(Options).items() if name not in ("trackers", "tool")}


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**options` a flag for each option, after its first three parameters."""
    *own, _ = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
    parameters[3:3] = map(_parameter, _OPTIONS.values())
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def to_launch_flags(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options that were given, and return them as JSON can hold them.

    Those of the live counters go into this process's variables instead: a dry run prints the flags, and a URL can hold
    a password.
    """
    flags = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in LIVE_OPTIONS:
            text = str(value or 0)
            read_variable(name, text)  # It raises if the value is bad.
            os.environ[variable_for(name)] = text
            continue
        checked = _OPTIONS[name].checked(value, label=flag_name(name))
        if name == "out_dir":
            flags[name] = str(checked)
        else:
            flags[name] = value if name == "ranks" else checked
    return flags


def _parameter(option: Option) -> inspect.Parameter:
    types = get_args(option.annotation) or (option.annotation,)
    flag_type = str if str in types else types[0]
    help_text = option.description.partition(". ")[0].removesuffix(".") + "."
    if option.default:
        help_text += f"  [default: {option.default}]"
    annotation = Annotated[flag_type | None, typer.Option(flag_name(option.name), help=help_text)]  # type: ignore[valid-type]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
