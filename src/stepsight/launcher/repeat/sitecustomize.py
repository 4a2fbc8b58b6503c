"""Python runs this first in a job's repeated run, to keep it from making a second W&B run.

WANDB_MODE=disabled is not enough: `wandb.init(mode=...)` and `WandbLogger(offline=True)` override it.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _DisableWandb:
    """An import hook that makes `wandb.init` always use mode="disabled"."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "wandb":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(_load, spec.loader.exec_module)
        return spec


def _load(execute: Any, module: Any) -> None:
    execute(module)
    if init := getattr(module, "init", None):
        module.init = functools.wraps(init)(lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))


def _run_shadowed_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _DisableWandb())
    _run_shadowed_sitecustomize()
