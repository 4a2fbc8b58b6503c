"""`StepsightCallback`: the front end for `lightning.pytorch` and `pytorch_lightning`."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from stepsight.capture import ranges
from stepsight.config.launch import Launch
from stepsight.config.settings import DEFAULT_OUT_DIR
from stepsight.frontends.callback import ONLY_THE_FIRST, BaseCallback
from stepsight.frontends.lightning import misuse
from stepsight.frontends.lightning.trial import write_no_checkpoints
from stepsight.frontends.setup import lightning_setup
from stepsight.session.ending import WindowDone
from stepsight.session.steps import StepDriver
from stepsight.system.classes import is_a
from stepsight.system.messages import attempt_quietly
from stepsight.system.switches import disabled
from stepsight.system.versions import too_old


def _import_packages() -> list[tuple[type, type]]:
    """The `Callback` and `Trainer` of each package that is installed."""
    packages, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            package = import_module(name)
            packages.append((package.Callback, package.Trainer))
        except Exception as error:  # A broken install of the package that the job doesn't use must not matter.
            failure = error
    if not packages:
        raise ImportError("StepsightCallback needs Lightning: pip install lightning") from failure
    return list(dict.fromkeys(packages))


_CALLBACKS, _TRAINERS = zip(*_import_packages(), strict=True)


def _unsupported(trainer: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    package = "lightning" if "lightning" in packages else "pytorch_lightning"
    return too_old(package.replace("_", "-"), getattr(sys.modules.get(package), "__version__", ""))


class StepsightCallback(BaseCallback, *_CALLBACKS):  # type: ignore[misc]
    """Records the batches `skip` to `skip + count - 1` of fit, validate, test or predict, and logs their summary.

    The arguments are those of `stepsight.Profiler`. By default the results go to the Trainer's loggers and to any
    active W&B run, and the files go to `stepsight-out` under the Trainer's `default_root_dir`.

    Attributes:
        summaries: The windows summarized so far in this process.
    """

    _has_fitted = False
    _validation: ranges.Range | None = None

    def _announce(self) -> None:
        misuse.expect_a_trainer()

    def __getstate__(self) -> dict[str, Any]:
        misuse.account_for_callback()
        return {**super().__getstate__(), "_validation": None}

    @cached_property  # Lightning reads it for every hook.
    def state_key(self) -> str:
        # To one package the other's `state_dict` looks like an override, and such callbacks need distinct keys.
        return f"{type(self).__qualname__}[{self._settings.skip}+{self._settings.count}]"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "fit")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._start(trainer, "validate")
        elif self._driver is not None:
            with self._warner.attempt("mark validation"):
                self._steps.pause()
                self._driver.begin_validation()
                self._validation = ranges.begin("validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "predict")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        """A validation inside `fit` is no step, so the driver leaves its batches out."""
        if self._driver is not None:
            self._driver.count_batch(batch)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._driver is not None and self._validation is not None:
            self._driver.check_pause()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps is not None:
            self._steps.pause()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._finish()
        elif self._driver is not None:
            self._driver.end_validation()
        self._end_validation()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)
        if isinstance(exception, WindowDone):  # Or Lightning would mark the loggers' runs as failed.
            loggers, trainer.loggers = trainer.loggers, []
            for logger in loggers:
                with self._warner.attempt("finish a logger"):
                    logger.finalize("success")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish()

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Only Fabric calls this hook."""
        misuse.warn_of_fabric()

    on_after_optimizer_step = on_after_setup

    def _start(self, trainer: Any, stage: str) -> None:
        misuse.account_for_callback()
        with self._warner.attempt("attach to the Trainer"):
            if disabled() or self._driver is not None or not self._is_in_charge(trainer):
                return
            from stepsight.frontends.lightning.steps import LightningSteps

            if trainer.is_global_zero and (old := _unsupported(trainer)):
                self._warner.warn(f"{old} Steps or phases may be missed.")
            settings, root = self._settings, str(trainer.default_root_dir)
            if settings.out_dir is None and "://" not in root:
                settings = replace(settings, out_dir=Path(root, DEFAULT_OUT_DIR).absolute())
            if stage == "fit":
                self._has_fitted = True
            driver = StepDriver(
                settings,
                self.summaries,
                setup=lightning_setup(trainer, stage),
                stage=stage,
                rank=trainer.global_rank,
                world_size=trainer.world_size,
                loggers=trainer.loggers,
                # A test after a fit must not replace the fit's figures.
                key_prefix=f"stepsight/{stage}" if self._has_fitted and stage != "fit" else "stepsight",
                torch_reserved=is_a(trainer.profiler, "PyTorchProfiler"),
                model=trainer.lightning_module,
            )
            self._attach(driver, LightningSteps(trainer, stage, driver, self))
            driver.use_loader(trainer.train_dataloader if stage == "fit" else None)
            batches = trainer.accumulate_grad_batches
            if stage == "fit" and settings.count % batches and trainer.is_global_zero:
                whole_cycles = math.ceil(settings.count / batches) * batches
                self._warner.warn(
                    f"count={settings.count} is not a multiple of accumulate_grad_batches={batches}, so the "
                    f"optimizer's share of a step will be off. Use count={whole_cycles}."
                )

    def _is_in_charge(self, trainer: Any) -> bool:
        """One callback marks a Trainer's steps: the script's first, or else the one that the launcher added."""
        own = [each for each in trainer.callbacks if isinstance(each, StepsightCallback)]
        chosen = [each for each in own if not isinstance(each, LauncherCallback)]
        if self in chosen[1:]:
            self._warner.warn(ONLY_THE_FIRST)
        candidates = chosen or own
        return bool(candidates) and candidates[0] is self

    def _end_validation(self) -> None:
        opened, self._validation = self._validation, None
        with attempt_quietly("mark validation"):
            ranges.end(opened)

    def _finish(self, error: BaseException | None = None) -> None:
        driver, steps, self._driver, self._steps = self._driver, self._steps, None, None
        if driver is None:
            return
        self._end_validation()
        with self._warner.attempt("detach from the Trainer"):
            steps.remove()
            if error is None:
                steps.pause()
        driver.close(error)


for _name in dir(_CALLBACKS[0]):
    if _name.startswith("on_") or _name in ("setup", "teardown"):
        misuse.keep_for_trainers(StepsightCallback, _name, _TRAINERS)


class LauncherCallback(StepsightCallback):
    """What `stepsight run` adds to every Trainer. It stands down where the script has its own."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        with self._warner.attempt("turn checkpoints off"):
            if Launch.read().no_checkpoints:
                write_no_checkpoints(trainer)
