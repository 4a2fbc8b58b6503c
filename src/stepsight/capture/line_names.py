"""Which frame of a stack to show the user. Only a file's name is kept, with no folder and no source text."""

from __future__ import annotations

import os
import re
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from stepsight import markers

PACKAGE_FILES = str(Path(__file__).parents[1]) + os.sep  # How the path of each begins.

# A file is in an installed package, which goes by its name, or else it is one of these.
_OWN, _HIDDEN = "<own>", "<hidden>"
_INSTALLED = re.compile(r".*-packages[/\\]([^/\\.]+)")
_HIDDEN_PACKAGES = ("torch", "stepsight")
_HIDDEN_FILES = (
    sysconfig.get_path("stdlib") + os.sep,
    PACKAGE_FILES,
    "<frozen",
    "<eval_with",
)
SESSION_FILES = str(Path(__file__).parents[1] / "session") + os.sep
_COMPILER_CACHE = re.compile(rf"[/\\](torchinductor_|{markers.INDUCTOR_FILE}$)")  # Its folder can have any name.
# These run the job's loop, and call back into its code.
_TRAINERS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "transformers", "accelerate")
_LOADER = os.sep.join(("", "torch", "utils", "data", ""))  # This part of torch is shown, and calls back too.
_EXPRESSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")


class Caller(NamedTuple):
    """The code that runs the steps, or that called the Trainer which does."""

    package: str = _OWN  # It is the job's own, even if it is installed.
    of_trainer: CodeType | None = None  # Its line is only ever `trainer.fit()`, which says nothing.


_ANY_CALLER = Caller()


def find_caller(frame: FrameType | None) -> Caller:
    """`frame` is on the stack that begins a step."""
    has_trainer = False
    while frame is not None:
        package = _package_of(frame.f_code.co_filename)
        if package in _TRAINERS:
            has_trainer = True
        elif package != _HIDDEN:
            return Caller(package, frame.f_code if has_trainer else None)
        frame = frame.f_back
    return _ANY_CALLER


def job_line(frame: FrameType | None, caller: Caller = _ANY_CALLER) -> str | None:
    """The innermost line of the job's own code, and then the line of the library that it is in, if any.

    That library is the one which the job or its Trainer called, such as a callback's, and not the ones that it uses.
    """
    innermost: dict[str, FrameType] = {}  # For each library.
    called = None
    is_in_trainer = False
    while frame is not None:
        package = _package_of(frame.f_code.co_filename)
        if called is None and frame.f_code.co_filename.startswith(SESSION_FILES):
            return None  # The window's own bookkeeping is no fault of the line that begins a step.
        if package in (_OWN, caller.package):
            break
        if package != _HIDDEN and not is_in_trainer:
            is_in_trainer = package in _TRAINERS or package == _LOADER
            if called is None or not is_in_trainer:
                called = innermost.setdefault(package, frame)
        frame = frame.f_back
    if frame is not None and called is not None and frame.f_code is caller.of_trainer:
        return _text(called)
    return markers.THROUGH_LINE.join(_text(each) for each in (frame, called) if each is not None) or None


@lru_cache(maxsize=4096)
def _package_of(file: str) -> str:
    if _LOADER in file:
        return _LOADER
    if installed := _INSTALLED.match(file):
        return _HIDDEN if installed[1] in _HIDDEN_PACKAGES else installed[1]
    return _HIDDEN if file.startswith(_HIDDEN_FILES) or _COMPILER_CACHE.search(file) else _OWN


def _text(frame: FrameType) -> str:
    """A comprehension or a lambda has no name, so it goes by the line that runs it."""
    file = frame.f_code.co_filename
    while frame.f_code.co_name in _EXPRESSIONS and frame.f_back and frame.f_back.f_code.co_filename == file:
        frame = frame.f_back
    return f"{os.path.basename(file)}:{frame.f_lineno or frame.f_code.co_firstlineno} in {frame.f_code.co_name}"
