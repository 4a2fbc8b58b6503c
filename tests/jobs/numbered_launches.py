"""Launches that name themselves, through the driver alone: launch N of step S has 100 * S + N blocks.

Odd launches are of `odd`, even ones of `even`, and each is followed by one that is named like NCCL's.
"""

import ctypes
import json
import sys
import time

cuda = ctypes.CDLL("libcuda.so.1")
context, module = ctypes.c_void_p(), ctypes.c_void_p()
kernels = {name: ctypes.c_void_p() for name in (b"even", b"odd", b"ncclDevKernel")}
entries = b"".join(b".visible .entry %s() { ret; }\n" % name for name in kernels)
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuModuleLoadData(ctypes.byref(module), b".version 6.0\n.target sm_50\n.address_size 64\n" + entries)
for name, kernel in kernels.items():
    assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, name)


def work(step):
    for number in range(1, 5):
        for name in (b"odd" if number % 2 else b"even", b"ncclDevKernel"):
            assert not cuda.cuLaunchKernel(kernels[name], 100 * step + number, 1, 1, 32, 1, 1, 0, None, None, None)
    assert not cuda.cuCtxSynchronize()


if sys.argv[1] == "bare":
    for step in range(6):
        work(step)
    print("waiting", flush=True)
    time.sleep(20)
else:
    import psutil

    import stepsight

    assert not [each for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"]
    with stepsight.Profiler(skip=2, count=2, **json.loads(sys.argv[1])) as profiler:
        for step in range(6):
            with profiler.step():
                work(step)
            if step == 2 and "pause" in sys.argv:
                profiler.pause()
                work(99)
print("the end")
