"""`ModelRecorder`: what one window of a loop learns of the model."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from stepsight.capture import gpu_memory
from stepsight.capture.backend import Backend
from stepsight.capture.model import contents, setup
from stepsight.capture.model.batches import BatchCounter
from stepsight.capture.model.calls import Call, Follower, follow_calls, why_calls_are_hidden
from stepsight.capture.model.finder import ModelFinder
from stepsight.capture.model.layers import LayerRanges
from stepsight.capture.model.passes import ForwardPasses
from stepsight.capture.model.usage import ModelUsage
from stepsight.capture.ranges import Closer
from stepsight.system.messages import attempt_quietly

_NO_LAYERS = "Layers were not recorded: {}."


class ModelRecorder:
    """Follows the job's modules in the last timed step, to find its model, and in the detail, to mark its layers.

    Only the thread that runs the steps may call it. A failure here costs the window only what was being recorded.

    Attributes:
        batches: The window tells it of each step's batches.
        notes: Why something is missing.
    """

    def __init__(self, backend: Backend, model: Any, batch_size: int | None) -> None:
        """`model` is None where the front end doesn't know it."""
        self.batches = BatchCounter(batch_size)
        self.notes: list[str] = []
        self._backend, self._thread = backend, threading.get_ident()
        self._models = [] if model is None else [model]
        self._gpu = gpu_memory.main_gpu()
        self._finder = ModelFinder()
        self._passes = ForwardPasses(partial(gpu_memory.allocated_bytes, self._gpu))
        self._usage = ModelUsage()
        self._layers: LayerRanges | None = None
        self._unfollow: Closer | None = None  # While it follows the modules' calls.

    def begin_last_timed_step(self) -> None:
        """A range needs its name as it opens, and that depends on whether the job has one model or several."""
        if not self._models and self._backend.has_detail:
            with attempt_quietly("find the model"):
                self._follow(self._look_for_model)

    def begin_detail(self) -> None:
        with attempt_quietly("record the model's layers"):
            if self._layers is None:
                self._models = self._models or self._finder.models()
                self._layers = LayerRanges(self._models)
            self._follow(partial(self._begin_layer, self._layers))

    def stop_following(self) -> None:
        unfollow, self._unfollow = self._unfollow, None
        if unfollow is not None:
            unfollow()

    def mark_layers(self) -> None:
        if self._layers is not None:
            with attempt_quietly("mark the model's layers"):
                self._layers.mark()

    def facts(self) -> dict[str, object]:
        """The work in a step, how the model is set up and used, and what is in the GPU's memory."""
        facts: dict[str, object] = {"trains": self._passes.trains}
        with attempt_quietly("count samples and tokens"):
            facts |= self.batches.facts()
        if self._gpu is None and self._passes.trains is None and not self._models:  # No module has run.
            return facts
        with attempt_quietly("find the model and the optimizers"):
            models, optimizers = self._models or self._finder.models(), contents.find_optimizers()
            with attempt_quietly("describe the model"):
                facts |= self._usage.facts(models) | setup.model_facts(models)
                facts["accumulates"] = self._passes.backward_passes > 0 or None
            with attempt_quietly("describe the optimizer"):
                facts |= setup.optimizer_facts(models, optimizers)
            if self._gpu is not None:
                facts |= self._memory_facts(models, optimizers)
        return facts

    def _memory_facts(self, models: list[Any], optimizers: list[Any]) -> dict[str, int]:
        gpu, trains = sys.modules["torch"].device("cuda", self._gpu), self._passes.trains is not False
        sizes = {"activation_bytes": self._passes.activation_bytes}
        with attempt_quietly("measure the parameters"):
            sizes["parameter_bytes"] = contents.parameter_bytes(models, optimizers, gpu)
        with attempt_quietly("measure the gradients"):
            sizes["gradient_bytes"] = contents.gradient_bytes(models, optimizers, gpu, trains=trains)
        with attempt_quietly("measure the optimizers' state"):
            sizes["optimizer_bytes"] = contents.optimizer_bytes(optimizers, gpu)
        return {name: size for name, size in sizes.items() if size}

    def _follow(self, on_call: Callable[[Call], Closer | None]) -> None:
        self.stop_following()
        if reason := why_calls_are_hidden():
            self.notes = [_NO_LAYERS.format(reason)]
            return
        self._unfollow = follow_calls(Follower(on_call))

    def _look_for_model(self, call: Call) -> Closer | None:
        return self._finder.begin(call) if threading.get_ident() == self._thread else None

    def _begin_layer(self, layers: LayerRanges, call: Call) -> Closer | None:
        """torch's profiler is on in the job's thread, and in autograd's, where checkpointing runs layers again."""
        torch = sys.modules["torch"]
        if not torch.autograd._profiler_enabled():
            return None
        is_outermost = layers.open_layer is None and torch._C._current_graph_task_id() == -1  # Not in a backward pass.
        with attempt_quietly("read a layer's inputs"):
            self.batches.add_layer_call(call)
            if is_outermost:
                self._passes.begin_call(call.module)
                if layers.name(call.module) == "":
                    self.batches.add_model_call(call, self._passes.backward_passes)
        with attempt_quietly("see how the model is called"):
            self._usage.add_call(call, is_outermost=is_outermost)
        close = layers.begin(call, has_range=not self._backend.full)
        return partial(self._end_outermost, close) if is_outermost and close else close

    def _end_outermost(self, close: Closer) -> None:
        close()
        self._passes.end_call()
