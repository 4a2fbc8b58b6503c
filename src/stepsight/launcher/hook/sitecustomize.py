"""How `stepsight run` gets into an unchanged job: this folder is on its PYTHONPATH, so each Python runs this first.

That Python may be old, or lack stepsight. So this file keeps to old syntax, and imports only what is built into
Python, until the job itself imports one of the modules in `_ACTIONS`.
"""

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_REPLIES = os.environ.get("STEPSIGHT_REPLIES") or os.devnull  # No file can be made under that.
_LAST_WORD_WAIT_S = 2


def _reply(name: str, text: str = "") -> None:
    """Leave a file for the launcher, as `stepsight.config.launch.Replies` does. The first process's text stays."""
    try:
        with open(os.path.join(_REPLIES, name), "xb") as file:
            file.write(os.fsencode(text))
    except OSError:
        pass


def _reply_at_exit() -> None:
    """Where the launcher became this process, let its observer say why it saw no steps before the job is gone."""
    running = os.path.join(_REPLIES, "running-" + str(os.getpid()))
    is_the_job = os.path.exists(running)
    if hasattr(sys, "last_value") and (is_the_job or "torch" in sys.modules):
        _reply("exception", type(sys.last_value).__name__)
    try:
        os.unlink(running)
        deadline = time.monotonic() + _LAST_WORD_WAIT_S
        while os.path.isdir(_REPLIES) and time.monotonic() < deadline:
            time.sleep(0.01)
    except (OSError, KeyboardInterrupt):
        pass


def _start_profiling(torch: "Any") -> None:
    _reply("reached-torch")
    from stepsight.autoload import add_to_torch

    add_to_torch()


def _add_callback(trainer: "Any") -> None:
    from stepsight.autoload import add_to_transformers

    add_to_transformers()


def _disable_wandb_in_a_repeat(wandb: "Any") -> None:
    """A repeated run must make no second W&B run, and `wandb.init(mode=...)` overrides WANDB_MODE=disabled."""
    import functools
    import json

    if json.loads(os.environ.get("STEPSIGHT_LAUNCH") or "{}").get("repeat") and hasattr(wandb, "init"):
        init = wandb.init
        wandb.init = functools.wraps(init)(lambda *args, **kwargs: init(*args, **dict(kwargs, mode="disabled")))


_ACTIONS: "dict[str, Callable[[Any], None]]" = {
    "torch": _start_profiling,
    "transformers.trainer": _add_callback,
    "wandb": _disable_wandb_in_a_repeat,
}


def _act_on(name: str) -> None:
    """Run a module's action, if the module has been imported and the action has not run yet."""
    if name in _ACTIONS and name in sys.modules:
        try:
            _ACTIONS.pop(name)(sys.modules[name])
        except Exception as error:
            _reply("import-failure", f"{sys.executable} ({type(error).__name__}: {error})")


class _ImportWatcher:
    """A finder that gives the other finders' own spec and loader, and acts once that loader has run the module."""

    def __init__(self) -> None:
        self._searching = False  # Another hook may ask all the finders in its turn. Python holds its import lock.

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _ACTIONS or self._searching:
            return None
        self._searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            _act_after_loading(spec.loader, name)
        return spec


def _act_after_loading(loader: "Any", name: str) -> None:
    execute = loader.exec_module

    def execute_and_act(module: "Any") -> None:
        if vars(loader).get("exec_module") is execute_and_act:
            del loader.exec_module
        execute(module)
        _act_on(name)

    loader.exec_module = execute_and_act


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    _reply("reached-python", str(os.getpid()))
    atexit.register(_reply_at_exit)
    sys.meta_path.insert(0, _ImportWatcher())
    for _name in list(_ACTIONS):  # A .pth file may have imported it.
        _act_on(_name)
    # The user's own takes this one's place. Python reports its errors, and ignores the one that says there is none.
    del sys.modules["sitecustomize"]
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
