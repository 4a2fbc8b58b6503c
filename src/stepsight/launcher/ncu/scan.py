"""Whether a command will mark steps: whether its scripts, or the project's modules behind them, use Lightning or us."""

from __future__ import annotations

import re
import shlex
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

MAX_FILES = 500
_MAX_BYTES = 2**20
_MARKERS = {"stepsight", "lightning", "pytorch_lightning"}
_IMPORT = re.compile(r"(?m)(?:^|[;:'\"])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., \t]+)")


def marks_steps(program: str, command: list[str]) -> bool:
    texts: deque[tuple[str, Path, bool]] = deque([("\n".join(command), Path.cwd() / "-c", False)])
    seen: set[Path] = set()
    entries = deque([Path(program), *_files_named(command)])
    roots = [Path.cwd()]
    while (texts or entries) and len(seen) < MAX_FILES:
        if entries:
            file = entries.popleft()
            roots.append(file.absolute().parent)
            found, is_entry = [file], True
        else:
            text, path, was_entry = texts.popleft()
            modules = list(_imports(text))
            if any(module.partition(".")[0] in _MARKERS for module in modules):
                return True
            if path.suffix != ".py":
                entries += [
                    file for line in text.splitlines() for file in _files_named(_words(line)) if file not in seen
                ]
            # An installed program is followed into its own package, but no further into libraries.
            installed = was_entry and path.suffix != ".py"
            found = [file for module in modules for file in _module_files(module, path, roots, installed)]
            is_entry = False
        for file in found:
            if file not in seen:
                seen.add(file)
                texts.append((_text(file), file.absolute(), is_entry))
    return False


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
            elif word.endswith((".py", ".sh")):
                yield from filter(Path.is_file, [Path(word)])
            elif not before and (program := shutil.which(word)):
                yield Path(program)


def _imports(text: str) -> Iterator[str]:
    for package, names in _IMPORT.findall(text):
        for name in re.findall(r"(?:^|[,(])\s*([\w.]+)", names):
            yield f"{package.removesuffix('.')}.{name}" if package else name


def _module_files(module: str, importer: Path, roots: list[Path], installed: bool) -> Iterator[Path]:
    parts = module.lstrip(".").split(".")
    if module.startswith("."):
        roots = list(importer.parents)[len(module) - len(module.lstrip(".")) - 1 :][:1]
    else:
        with suppress(ImportError, ValueError):
            spec = find_spec(parts[0])
            if spec is not None and spec.origin is not None and spec.has_location:
                top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
                is_library = any(re.fullmatch(r"(site|dist)-packages|python3\.\d+", part) for part in top.parts)
                if installed or not is_library or top in importer.parents:
                    roots = [*roots, top.parent]
    for root in dict.fromkeys(roots):
        for depth in range(1, len(parts) + 1):
            path = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (path / "__init__.py", path.parent / f"{path.name}.py"))
