"""Keeping a Trainer that runs only to be profiled from leaving checkpoints and second runs behind."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from stepsight.system.classes import is_a

_TUNER_FILES = (".lr_find_", ".scale_batch_size_")  # The Tuner reads these back, and removes them.


def write_no_checkpoints(trainer: Any) -> None:
    """The callbacks go too, since they also delete and relink earlier checkpoints."""
    trainer.callbacks = [each for each in trainer.callbacks if not is_a(each, "Checkpoint")]
    trainer.save_checkpoint = _SaveOnlyForTuner(trainer)


class _SaveOnlyForTuner:
    """Takes the place of `Trainer.save_checkpoint`. Unlike a closure, it can be pickled with the Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.basename(filepath).startswith(_TUNER_FILES):
            type(self._trainer).save_checkpoint(self._trainer, filepath, *args, **kwargs)


def silence_loggers(private_folder: str) -> None:
    """Call while a Trainer is being made: it starts its loggers' runs before any callback's hook.

    WandbLogger stays, because W&B itself is disabled in a repeated run.
    """
    for package in ("lightning.pytorch", "pytorch_lightning"):
        trainer = getattr(sys.modules.get(package), "Trainer", None)
        if trainer is not None and not isinstance(trainer.loggers, _SilencedLoggers):
            trainer.loggers = _SilencedLoggers(trainer.loggers, Path(private_folder, "logs"))


class _SilencedLoggers(property):
    """Takes the place of `Trainer.loggers`, and swaps each logger that is assigned to it for a silent one."""

    def __init__(self, original: property, folder: Path) -> None:
        super().__init__(original.fget, original.fset)
        self._folder = folder

    def __set__(self, trainer: Any, loggers: Any) -> None:
        silenced = [each if is_a(each, "WandbLogger") else _SilentLogger(self._folder) for each in loggers or ()]
        super().__set__(trainer, silenced)


class _Anything:
    """Takes any call, as a logger's `experiment` has to."""

    def __getattr__(self, name: str) -> _Anything:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything()

    def __call__(self, *args: Any, **kwargs: Any) -> _Anything:
        return _Anything()

    def __getitem__(self, key: Any) -> _Anything:
        return _Anything()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


class _SilentLogger(_Anything):
    """A logger that drops what it is given. Files that the job puts in its folder go when the launcher ends."""

    name, version, group_separator = "stepsight", 0, "/"

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.save_dir = self.log_dir = self.root_dir = str(folder)
