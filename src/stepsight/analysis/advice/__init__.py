"""What to change for each finding, written for the job's own framework. docs/findings.md describes the choices."""

from stepsight.analysis.advice.attention import fuse_attention
from stepsight.analysis.advice.checkpointing import checkpoint_less
from stepsight.analysis.advice.compiling import fuse_kernels, launch_less
from stepsight.analysis.advice.copies import fetch_results, overlap_inputs, overlap_results, pin_inputs
from stepsight.analysis.advice.optimizer import fuse_optimizer
from stepsight.analysis.advice.precision import mixed_precision
from stepsight.analysis.advice.shapes import channels_last, pad_sizes
from stepsight.analysis.advice.waits import read_less, send_without_waiting, wait_less

__all__ = [
    "channels_last",
    "checkpoint_less",
    "fetch_results",
    "fuse_attention",
    "fuse_kernels",
    "fuse_optimizer",
    "launch_less",
    "mixed_precision",
    "overlap_inputs",
    "overlap_results",
    "pad_sizes",
    "pin_inputs",
    "read_less",
    "send_without_waiting",
    "wait_less",
]
