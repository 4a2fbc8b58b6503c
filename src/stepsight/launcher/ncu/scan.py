"""Whether a command will have steps: whether its scripts, or the project's modules behind them, train or use us."""

from __future__ import annotations

import re
import shlex
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

MAX_FILES = 500
_MAX_BYTES = 2**20
_MARKERS = {"stepsight", "lightning", "pytorch_lightning"}
_IMPORT = re.compile(r"(?m)(?:^|[;:'\"])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., \t]+)")
_PROFILED = re.compile(r"stepsight\.profiled\b|from stepsight(\.serving)? import (\([^)]*|.*)\bprofiled\b")
# An optimizer, or a Trainer that has one, outside a comment.
_TRAINS = re.compile(r"(?m)^[^#\n]*?(\btorch\.optim\b|\boptim\.\w+\(|Trainer\(|opt\w*\.step\(|\.step\(\w*opt)")
_APPLICATION = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?")  # As uvicorn and gunicorn take it.


class _Source(NamedTuple):
    text: str
    modules: list[str]  # Those that it imports.
    is_library: bool


def marks_steps(program: str, command: list[str]) -> bool:
    """An optimizer counts only in the project's own files, since torchrun's and accelerate's name some too."""
    return any(
        _has_marker(each.modules) or (not each.is_library and _TRAINS.search(each.text))
        for each in _sources(program, command)
    )


def serves(program: str, command: list[str]) -> bool:
    """Whether the command uses `stepsight.profiled`."""
    return any(_has_marker(each.modules) and _PROFILED.search(each.text) for each in _sources(program, command))


def _sources(program: str, command: list[str]) -> Iterator[_Source]:
    """Yield each script or module that the command leads to."""
    inline = list(_imports("\n".join(command)))  # python -c
    yield _Source("\n".join(command), inline, is_library=False)
    entries = [Path(program), *_files_named(command)]
    roots = [Path.cwd(), *(file.absolute().parent for file in entries)]
    inline = [module for module in inline if not _has_marker([module])]
    given = [file for module in inline for file in _module_files(module, Path("-c"), roots, installed=False)]
    # The project's own files go first, so that a launcher such as torchrun can't use up the limit.
    waiting, seen = deque(sorted([*entries, *given], key=_is_library)), set[Path]()
    while waiting and len(seen) < MAX_FILES:
        if (file := waiting.popleft().absolute()) in seen:
            continue
        seen.add(file)
        text = _text(file)
        modules = list(_imports(text))
        yield _Source(text, modules, _is_library(file))
        modules = [module for module in modules if not _has_marker([module])]
        # An installed program is followed into its own package, but no further into libraries.
        is_program = file.suffix != ".py"
        found = [each for module in modules for each in _module_files(module, file, roots, installed=is_program)]
        if is_program:
            scripts = [each for line in text.splitlines() for each in _files_named(_words(line))]
            roots += [each.absolute().parent for each in scripts]
            found += scripts
        for each in found:
            if _is_library(each):
                waiting.append(each)
            else:
                waiting.appendleft(each)


def _has_marker(modules: list[str]) -> bool:
    return any(module.partition(".")[0] in _MARKERS for module in modules)


def _is_library(path: Path) -> bool:
    return any(re.fullmatch(r"(site|dist)-packages|python3\.\d+", part) for part in path.parent.parts)


def _text(file: Path) -> str:
    with suppress(OSError), file.open("rb") as opened:
        content = opened.read(_MAX_BYTES)
        return "" if b"\0" in content else content.decode("utf-8-sig", errors="replace")
    return ""


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line.rstrip("\\"), comments=True)
    except ValueError:
        return line.split()


def _files_named(words: list[str]) -> Iterator[Path]:
    for before, word in zip(["", *words], words, strict=False):
        with suppress(OSError, ValueError):
            if before == "-m":
                for module in (word, f"{word}.__main__"):
                    yield from _module_files(module, Path("-m"), [Path.cwd()], installed=True)
            elif target := _APPLICATION.fullmatch(word):
                yield from _module_files(target[1], Path("-m"), _application_folders(words), installed=True)
            elif word.endswith((".py", ".sh")):
                yield from filter(Path.is_file, [Path(word)])
            elif not before and (program := shutil.which(word)):
                yield Path(program)


def _application_folders(words: list[str]) -> list[Path]:
    options = "\0".join(words)
    return [Path.cwd(), *map(Path, re.findall(r"--(?:app-dir|chdir|pythonpath)[=\0]([^\0]+)", options))]


def _imports(text: str) -> Iterator[str]:
    for package, names in _IMPORT.findall(text):
        for name in re.findall(r"(?:^|[,(])\s*([\w.]+)", names):
            yield f"{package.removesuffix('.')}.{name}" if package else name


def _module_files(module: str, importer: Path, roots: list[Path], installed: bool) -> Iterator[Path]:
    """The files that importing a module runs. Installed libraries count only with `installed`, or from within."""
    parts = module.lstrip(".").split(".")
    if module.startswith("."):
        dots = len(module) - len(module.lstrip("."))
        roots = list(importer.parents)[dots - 1 : dots]
    else:
        with suppress(ImportError, ValueError):
            spec = find_spec(parts[0])
            if spec is not None and spec.origin is not None and spec.has_location:
                top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
                if installed or not _is_library(top) or top in importer.parents:
                    roots = [*roots, top.parent]
    for root in dict.fromkeys(roots):
        for depth in range(1, len(parts) + 1):
            path = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (path / "__init__.py", path.parent / f"{path.name}.py"))
