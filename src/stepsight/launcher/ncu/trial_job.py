"""Launches one empty kernel, once ncu has had its chance to attach. It needs no torch.

As a bare script, it imports nothing of stepsight, and so has a polling loop of its own.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from typing import Any

_PTX = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry trial() { ret; }\n"


def _load() -> tuple[Any, ctypes.c_void_p] | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    failed = (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuModuleLoadData(ctypes.byref(module), _PTX)
        or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"trial")
    )
    return None if failed else (cuda, kernel)


def main(folder: str) -> None:
    loaded = _load()
    os.symlink(str(os.getpid()), os.path.join(folder, "ready"))
    deadline = time.monotonic() + 60
    while not os.path.exists(os.path.join(folder, "go")) and time.monotonic() < deadline:
        time.sleep(0.02)
    if loaded is not None:
        cuda, kernel = loaded
        cuda.cuProfilerStart()
        cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, None, None)
        cuda.cuCtxSynchronize()
        cuda.cuProfilerStop()


if __name__ == "__main__":
    main(sys.argv[1])
