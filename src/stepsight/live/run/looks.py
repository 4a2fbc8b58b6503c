"""What a job's stack says that it is doing. Nothing is patched, so it holds however a function was imported."""

from __future__ import annotations

from types import FrameType

from stepsight.capture.line_names import SESSION_FILES
from stepsight.live.run.laps import CHECKPOINT, COMPILE, DATA, OWN

_ANY_MODULE = ("",)
# By a function's name: the use of the time inside it, and how the name of its module has to start.
_FUNCTIONS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "save": (CHECKPOINT, ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "lightning")),
    "async_save": (CHECKPOINT, ("torch.distributed.checkpoint",)),
    "save_file": (CHECKPOINT, ("safetensors",)),
    "save_model": (CHECKPOINT, ("safetensors", "accelerate", "transformers")),
    "save_state": (CHECKPOINT, ("accelerate",)),
    "save_pretrained": (CHECKPOINT, _ANY_MODULE),
    "save_checkpoint": (CHECKPOINT, _ANY_MODULE),
    "__reduce__": (None, ("torch.storage",)),  # Pickling a tensor calls `torch.save`.
    "_compile": (COMPILE, ("torch._dynamo.convert_frame",)),
    "compile_fx_inner": (COMPILE, ("torch._inductor",)),
    "autotune_to_one_config": (COMPILE, ("torch._inductor",)),
    "compile": (COMPILE, ("triton.compiler",)),
    "__iter__": (DATA, ("torch.utils.data.dataloader",)),
    "__next__": (DATA, ("torch.utils.data.dataloader",)),
}


def use_of(frames: dict[int, FrameType], thread: int) -> str | None:
    """`frames` are every thread's innermost. On a GPU, autograd's own thread compiles a backward pass."""
    frame = frames.get(thread)
    use = _outermost_use(frame)
    waits_for_autograd = frame is not None and _module(frame).startswith("torch.autograd")
    if use is None and waits_for_autograd and COMPILE in map(_outermost_use, frames.values()):
        return COMPILE
    return use


def _outermost_use(frame: FrameType | None) -> str | None:
    use = None
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(SESSION_FILES):
            return OWN
        if (known := _FUNCTIONS.get(code.co_name)) and _module(frame).startswith(known[1]):
            use = known[0]
        frame = frame.f_back
    return use


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
