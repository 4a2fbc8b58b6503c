"""The models: how each was first written, and the findings whose fixes apply to it."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.models.choices import Choices

AS_WRITTEN = "as-written"
ALL_FIXES = "all-fixes"


@dataclass(frozen=True)
class Model:
    """`job` is "module.function" in the package `jobs`. A model with no `fixes` is already tuned."""

    job: str
    choices: Choices
    fixes: tuple[str, ...] = ()

    def variants(self) -> dict[str, Choices]:
        """The model with each fix alone, with all of them, and last as written."""
        variants = {fix: self.choices.fixed(fix) for fix in self.fixes}
        if len(self.fixes) > 1:
            variants[ALL_FIXES] = self.choices.fixed(*self.fixes)
        return variants | {AS_WRITTEN: self.choices}


# They start to compile in this order, so the slowest come first.
MODELS = {
    "trainer-qwen": Model("pretraining.train", Choices(bf16=True), ("unfused-ops",)),
    "generate-llama": Model("generation.serve", Choices(), ("launch-bound",)),
    "lightning-mixer": Model("mixer.fit", Choices(tf32=True), ("tf32-math", "unfused-optimizer", "unfused-ops")),
    "gpt": Model(
        "language.gpt",
        Choices(bf16=True),
        ("unfused-attention", "misaligned-matmul", "unfused-optimizer", "unfused-ops"),
    ),
    "vit": Model("vision.vit", Choices(bf16=True), ("unfused-attention", "unfused-optimizer", "unfused-ops")),
    "encoder": Model("language.encoder", Choices(tf32=True), ("tf32-math", "unfused-optimizer", "unfused-ops")),
    "wide-gpt": Model("language.wide_gpt", Choices(bf16=True, sdpa=True), ("unfused-optimizer", "unfused-ops")),
    "checkpointed-gpt": Model(
        "language.long_gpt",
        Choices(bf16=True, sdpa=True, fused_optimizer=True, checkpointing=True),
        ("recomputation", "unfused-ops"),
    ),
    "unet": Model("vision.unet", Choices(), ("tf32-math", "memory-format", "unfused-optimizer", "unfused-ops")),
    "vgg": Model("vision.vgg", Choices(bf16=True), ("memory-format", "unfused-optimizer", "unfused-ops")),
    "recommender": Model("dense.recommender", Choices(), ("fp32-matmul", "unfused-optimizer", "unfused-ops")),
    "tuned-gpt": Model("language.large_gpt", Choices(bf16=True, sdpa=True, fused_optimizer=True, compiled=True)),
    "tuned-mlp": Model("dense.large_mlp", Choices(bf16=True, fused_optimizer=True, compiled=True)),
}
