"""How the job is set up, as its window recorded that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args
from urllib.parse import unquote

from stepsight import markers
from stepsight.analysis.steps import Scope
from stepsight.readers.tables import Capture, rows_named
from stepsight.system.versions import numbers

Framework = Literal["lightning", "transformers", "loop", "serving"]
Precision = Literal["32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]  # Lightning's names.
Clipping = Literal["norm", "value", "own"]  # "own" is a LightningModule that may clip by itself.
# What the job calls: one module with a `forward` of its own, one of torch's own, or several modules.
Entry = Literal["model", "builtin", "parts"]
Generator = Literal["transformers", "own"]  # Whose `generate` it is.
CheckpointingOption = Literal["activation_checkpointing", "gradient_checkpointing"]

_INDUCTOR_KERNELS = ("triton_poi_", "triton_red_", "triton_per_", "triton_tem_")


@dataclass(frozen=True)
class TransformersModel:
    """The `PreTrainedModel` that is the job's model, or is a part of it."""

    kind: str  # Its class's name.
    path: str = ""  # Its name in the job's model, as in `named_modules()`.
    attention: str | None = None  # Its implementation, such as "eager" or "sdpa".
    has_sdpa: bool = False
    has_static_cache: bool = False  # Whether `generate` can compile it with one.
    is_checkpointed: bool = False


@dataclass(frozen=True)
class Job:
    """What advice is written for. A field is None where it is not known, as in a capture made without stepsight."""

    recorded: dict[str, str] = field(default_factory=dict)  # Every fact in the window's `markers.JOB` mark.
    framework: Framework | None = None  # Whose front end marked the steps.
    trains: bool | None = None
    precision: Precision | None = None
    accumulates: bool | None = None  # Whether an update takes the gradients of several batches.
    clipping: Clipping | None = None  # Lightning's, where its mixed precision would check the optimizer first.

    entry: Entry | None = None
    entry_class: str | None = None  # If it calls one module, that one's class, and its name in the job's model.
    entry_path: str = ""
    generator: Generator | None = None  # None if the job calls no `generate`.
    is_compiled: bool | None = None  # Whether `torch.compile` runs any of the model.
    uses_cuda_graphs: bool = False
    vocabulary: int | None = None  # The rows of the model's largest embedding.
    transformers_model: TransformersModel | None = None

    optimizer: str | None = None  # Its class's name.
    optimizer_is_torchs: bool | None = None
    optimizer_is_fused: bool | None = None
    optimizer_can_fuse: bool | None = None  # False with sparse gradients, complex parameters or `differentiable`.

    # The transformers Trainer's.
    trainer_made_optimizer: bool | None = None
    checkpointing_option: CheckpointingOption | None = None  # The argument that has turned checkpointing on.
    filters_nan_losses: bool | None = None

    @property
    def is_serving(self) -> bool:
        return self.framework == "serving"

    @property
    def only_infers(self) -> bool:
        return self.is_serving or self.trains is False

    def has_transformers_before(self, version: str) -> bool:
        """False where the capture doesn't say."""
        found = numbers(self.recorded.get("transformers_version", ""))
        return bool(found) and found < numbers(version)


def job_of(capture: Capture, scope: Scope, marks: list[str]) -> Job:
    """`marks` are the names that stepsight wrote, in order."""
    facts = markers.window_facts(next((mark for mark in marks if markers.kind_of(mark) == markers.JOB), ""))
    is_compiled = markers.flag(facts, "compiled")
    if is_compiled is None and rows_named(scope.counted.kernels, lambda name: name.startswith(_INDUCTOR_KERNELS)).any():
        is_compiled = True
    generator, vocabulary = _one_of(Generator, facts, "generator"), markers.fact(facts, "vocabulary", int)
    if generator == "own" and vocabulary is None:  # With no embedding, what it generates is not text.
        generator = None
    return Job(
        recorded=facts,
        framework="serving" if scope.calls is not None else _one_of(Framework, facts, "framework"),
        trains=markers.flag(facts, "trains"),
        precision=_one_of(Precision, facts, "precision"),
        accumulates=markers.flag(facts, "accumulates"),
        clipping=_one_of(Clipping, facts, "clipping"),
        entry=_one_of(Entry, facts, "entry"),
        entry_class=_name(facts, "entry_class"),
        entry_path=unquote(facts.get("entry_path", "")),
        generator=generator,
        is_compiled=is_compiled,
        uses_cuda_graphs=bool(capture.launches["graph"].any()),
        vocabulary=vocabulary,
        transformers_model=_transformers_model(facts),
        optimizer=_name(facts, "optimizer"),
        optimizer_is_torchs=markers.flag(facts, "optimizer_is_torchs"),
        optimizer_is_fused=markers.flag(facts, "optimizer_is_fused"),
        optimizer_can_fuse=markers.flag(facts, "optimizer_can_fuse"),
        trainer_made_optimizer=markers.flag(facts, "trainer_made_optimizer"),
        checkpointing_option=_one_of(CheckpointingOption, facts, "checkpointing_option"),
        filters_nan_losses=markers.flag(facts, "filters_nan_losses"),
    )


def _transformers_model(facts: dict[str, str]) -> TransformersModel | None:
    if (kind := _name(facts, "transformers_class")) is None:
        return None
    return TransformersModel(
        kind=kind,
        path=unquote(facts.get("transformers_path", "")),
        attention=_name(facts, "attention"),
        has_sdpa=bool(markers.flag(facts, "has_sdpa")),
        has_static_cache=bool(markers.flag(facts, "has_static_cache")),
        is_checkpointed=bool(markers.flag(facts, "checkpointed")),
    )


def _name(facts: dict[str, str], key: str) -> str | None:
    """Advice puts names into code to paste, so a capture can give nothing else."""
    name = facts.get(key, "")
    return name if name.isidentifier() else None


def _one_of(choices: Any, facts: dict[str, str], key: str) -> Any:
    return facts[key] if facts.get(key) in get_args(choices) else None
