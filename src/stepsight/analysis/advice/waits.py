"""Advice on a CPU that waits for the GPU."""

from __future__ import annotations

from stepsight.analysis.advice import copies
from stepsight.analysis.advice.compiling import launch_less
from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job

LOG_TENSOR = Snippet('self.log("loss", loss)  # Not loss.item(), and with no prog_bar=True.')
NO_NAN_FILTER = Snippet("args = TrainingArguments(..., logging_nan_inf_filter=False, logging_steps=100)")
READ_RARELY = Snippet("""
    losses = []  # Before the loop.

    losses.append(loss.detach().clone())
    if len(losses) == 100:
        print(torch.stack(losses).mean().item())
        losses.clear()
""")

_NO_BRANCHES = " Use `torch.where` in place of a branch or a boolean mask."


def read_less(job: Job) -> str:
    if job.generator:
        return f"`generate` reads from the GPU at each token, to see if it is done. {launch_less(job)}"
    if job.framework == "lightning" and not job.only_infers:
        return with_code(f"Give `self.log` tensors, which Lightning reads only as it logs.{_NO_BRANCHES}", LOG_TENSOR)
    if job.filters_nan_losses:
        prose = (
            "The Trainer reads each loss to keep NaNs out of its log. Turn that off, which leaves training as it is, "
            f"and take any `.item()` out of your model and callbacks.{_NO_BRANCHES}"
        )
        return with_code(prose, NO_NAN_FILTER)
    if job.framework == "transformers":
        return f"Raise `logging_steps`, and take any `.item()` out of your model and callbacks.{_NO_BRANCHES}"
    if job.only_infers:
        return f"Keep values on the GPU, and read them all at the end with one `.tolist()`.{_NO_BRANCHES}"
    return with_code(
        f"Keep values on the GPU, and call `.item()` every hundred steps or so.{_NO_BRANCHES}", READ_RARELY
    )


def send_without_waiting(job: Job) -> str:
    constants = "Make tensors on the GPU, and constants once, with `register_buffer`."
    if job.generator:
        return f"{constants} {launch_less(job)}"
    if job.framework == "lightning":
        return f"{constants} Lightning copies a batch without waiting, so put any other input in the batch."
    if job.framework == "transformers":
        return f"{constants} {copies.pin_inputs(job)}"
    return with_code(f"{constants} Copy pinned inputs with `non_blocking=True`.{copies.NO_REUSE}", copies.SEND)


def wait_less(job: Job) -> str:
    fix = "Take `torch.cuda.synchronize()` and `torch.cuda.empty_cache()` out of the step, and time with CUDA events."
    if job.framework == "transformers":
        fix += " Leave `torch_empty_cache_steps` unset."
    return fix + " Keep a wait that comes before reading a `non_blocking` copy to the CPU, or another stream's result."
