"""Record an Nsight Compute report of over 1 GB, and measure the time and memory that summarizing it takes.

    python benchmarks/large_report.py [REPORT]

Recording needs a GPU, ncu and ptxas. Like a job that uses several large libraries, it launches one kernel from each of
many large modules, whose SASS ncu imports. With REPORT, that file is summarized instead.
"""

from __future__ import annotations

import ctypes
import json
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stepsight.system.tools import find_tool

REPORT_BYTES = 1.05e9
KERNELS, INSTRUCTIONS = 100, 4000
SEED = 1234.5678  # A constant in the code. Changing it makes each copy of the module a new one.
STEPSIGHT = [sys.executable, "-m", "stepsight"]


def build_module(folder: Path, architecture: str) -> Path:
    steps = "".join(
        f".loc 1 {n // 10 + 1} 0\n" * (n % 10 == 0) + "fma.rn.f32 x, x, y, y;\n" for n in range(INSTRUCTIONS)
    )
    body = f"{{\n.reg .f32 x, y;\n.reg .u64 p;\nld.param.u64 p, [out];\nld.global.f32 y, [p];\nadd.f32 x, y, {SEED};\n"
    kernels = (
        f".visible .entry k{n}(.param .u64 out)\n{body}{steps}st.global.f32 [p], x;\nret;\n}}\n" for n in range(KERNELS)
    )
    source, module = folder / "module.ptx", folder / "module.cubin"
    source.write_text('.version 7.0\n.target sm_75\n.address_size 64\n.file 1 "chain.cu"\n' + "".join(kernels))
    subprocess.run(
        ["ptxas", f"-arch={architecture}", "-lineinfo", "--split-compile=0", "-o", module, source], check=True
    )
    return module


def launch_from_copies(module: bytes, copies: int) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, loaded, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    assert not cuda.cuInit(0)
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxSetCurrent(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(memory), 4)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    for copy in range(copies):
        image = module.replace(struct.pack("f", SEED), struct.pack("f", SEED + copy))
        assert not cuda.cuModuleLoadData(ctypes.byref(loaded), image)
        assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), loaded, b"k%d" % (copy % KERNELS))
        assert not cuda.cuLaunchKernel(kernel, 1024, 1, 1, 256, 1, 1, 0, None, arguments, None)
        assert not cuda.cuCtxSynchronize()
        assert not cuda.cuModuleUnload(loaded)


def record(folder: Path) -> Path:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    module = build_module(folder, "sm_" + subprocess.check_output(query, text=True).split()[0].replace(".", ""))
    copies, report = int(REPORT_BYTES // module.stat().st_size) + 1, folder / "large.ncu-rep"
    options = ["--clock-control=none", "--import-sass=yes", "--section=SpeedOfLight", "--section=SourceCounters"]
    job = [sys.executable, __file__, "--launch", str(module), str(copies)]
    subprocess.run([find_tool("ncu"), *options, f"--export={report}", *job], check=True, stdout=subprocess.DEVNULL)
    return report


def summarize(report: Path) -> None:
    """Memory is the largest sum of the resident sizes of the command and its children, sampled every 20 ms."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([*STEPSIGHT, "summarize", "--json", str(report)], stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.02)
        output.seek(0)
        summary = json.load(output)
    with_lines = sum(bool(kernel["source_lines"]) for kernel in summary["kernels"])
    print(
        f"{report.stat().st_size / 1e9:.2f} GB, {summary['gpu']['kernel_count']} launches, {with_lines} kernels "
        f"with source lines: {time.monotonic() - began:.0f} s, {peak / 1e9:.2f} GB of memory"
    )


def main() -> None:
    if sys.argv[1:2] == ["--launch"]:
        launch_from_copies(Path(sys.argv[2]).read_bytes(), int(sys.argv[3]))
        return
    with tempfile.TemporaryDirectory() as folder:
        summarize(Path(sys.argv[1]) if sys.argv[1:] else record(Path(folder)))


if __name__ == "__main__":
    main()
