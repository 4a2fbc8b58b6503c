"""Advice on fusing the optimizer's update."""

from __future__ import annotations

from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job

FUSED = Snippet("optimizer = torch.optim.$optimizer(..., fused=True)")
CLIPPING_HOOK = Snippet("""
    # In the LightningModule. Keep the Trainer's gradient_clip_val.
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        torch.nn.utils.clip_grad_${clipping}_(weights, gradient_clip_val)
""")
TRAINER_ADAMW = Snippet('args = TrainingArguments(..., optim="adamw_torch_fused")')
TRAINER_OTHER = Snippet("""
    kind, settings = Trainer.get_optimizer_cls_and_kwargs(args)
    trainer = Trainer(..., optimizer_cls_and_kwargs=(kind, {**settings, "fused": True}))
""")

OWN_CLIPPING = (
    " In mixed precision `self.clip_gradients` refuses a fused optimizer: call `torch.nn.utils.clip_grad_norm_` in "
    "its place."
)
_FUSED_ON_CUDA = ("Adam", "AdamW", "SGD")  # Only recent versions of torch fuse Adagrad there.
_NUMERICS = " The update is the same, except for rounding."


def fuse_optimizer(job: Job, optimizer: str) -> str | None:
    """`optimizer` is "Adam", "AdamW", "SGD" or "Adagrad". None where the job can't safely use the fused one."""
    if optimizer not in _FUSED_ON_CUDA or job.optimizer_is_fused or job.optimizer_can_fuse is False:
        return None
    if job.clipping and job.precision == "16-mixed":  # Lightning would leave the gradients scaled for the clipping.
        return None
    if job.trainer_made_optimizer:
        snippet = TRAINER_ADAMW if optimizer == "AdamW" else TRAINER_OTHER
        return with_code(f"Have the Trainer make its `{optimizer}` fused.{_NUMERICS}", snippet)
    if job.optimizer_is_torchs is False and job.optimizer in (optimizer, None):
        prose = f"Use torch's own `{optimizer}`, fused. Its defaults may differ from your class's, so give them all."
    else:
        prose = f"Add `fused=True` to the arguments that your `{optimizer}` has now, and drop any `foreach`."
    prose += _NUMERICS
    snippets = [FUSED]
    if job.clipping == "own":
        prose += OWN_CLIPPING
    elif job.clipping:
        prose += " Lightning's mixed precision refuses to clip gradients for it, so the hook does that (not in fp16)."
        snippets.append(CLIPPING_HOOK)
    elif job.framework is None:
        prose += " Lightning's mixed precision refuses it together with `gradient_clip_val`."
    return with_code(prose, *snippets, optimizer=optimizer, clipping=job.clipping)
