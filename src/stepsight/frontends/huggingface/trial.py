"""Keeping a Trainer that runs only to be profiled from leaving checkpoints and second runs behind."""

from __future__ import annotations

import functools
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback


def write_no_checkpoints(trainer: Any) -> None:
    """Saving is also what rotates earlier checkpoints away."""
    trainer.callback_handler.callbacks.append(_AskForNoCheckpoint())
    trainer._save_checkpoint = _save_nothing  # With save_strategy="best", the Trainer asks no callback.


def _save_nothing(*args: Any, **kwargs: Any) -> None:
    """Unlike a lambda, it can be pickled with the Trainer."""


class _AskForNoCheckpoint(TrainerCallback):  # type: ignore[misc]
    """Has the last word on saving, so that no callback's `on_save` looks for a checkpoint that isn't there."""

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.best_model_checkpoint = None  # After its last log, the Trainer would delete all the others.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = False

    on_epoch_end = on_step_end


def silence_trackers() -> None:
    """No Trainer gets the callbacks behind `report_to`. W&B's stays, since W&B itself is disabled in a repeated run."""
    add_callback = CallbackHandler.add_callback

    @functools.wraps(add_callback)
    def add_unless_tracker(self: Any, callback: Any) -> None:
        kinds = (callback if isinstance(callback, type) else type(callback)).__mro__
        integrations = {kind.__name__ for kind in kinds if kind.__module__.startswith("transformers.integrations.")}
        if not integrations or "WandbCallback" in integrations:
            add_callback(self, callback)

    CallbackHandler.add_callback = add_unless_tracker
