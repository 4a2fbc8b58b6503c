"""Time `stepsight summarize --json` against other tools, on captures that are repeated end to end.

    python benchmarks/analysis_speed.py SMALL LARGE [ROUNDS]

SMALL and LARGE are two nsys exports or two torch traces, one ten times the other. An export's peer is `nsys stats`. A
trace's is Holistic Trace Analysis, which has to be installed. Every run is a new process, the tools take turns, and
the medians are given.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stepsight.system.tools import find_tool

REPORTS = "cuda_gpu_kern_sum,cuda_gpu_mem_time_sum,cuda_gpu_mem_size_sum,cuda_api_sum,nvtx_gpu_proj_sum"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis

analysis = TraceAnalysis(trace_files={0: sys.argv[2]}, trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_memory_bw_summary()
"""


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak memory in GB of the largest process."""
    with tempfile.TemporaryFile("w+") as log:
        began = time.monotonic()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - began, status
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def measure_peer(large: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(large, folder)  # nsys stats writes to its input.
        if large.suffix == ".sqlite":
            return measure([find_tool("nsys"), "stats", "--report", REPORTS, str(copy)])
        return measure([sys.executable, "-c", HTA, folder, str(copy)])


def main() -> None:
    small, large = map(Path, sys.argv[1:3])
    summarize = [sys.executable, "-m", "stepsight", "summarize", "--json"]
    rounds = [
        (measure([*summarize, str(small)]), measure([*summarize, str(large)]), measure_peer(large))
        for _ in range(int(sys.argv[3]) if sys.argv[3:] else 3)
    ]
    medians = []
    for label, runs in zip((small.name, large.name, "the peer"), zip(*rounds, strict=True), strict=True):
        seconds, memory = zip(*runs, strict=True)
        medians.append(statistics.median(seconds))
        print(f"{label}: {medians[-1]:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), {max(memory):.2f} GB")
    print(f"{medians[2] / medians[1]:.1f} times as fast; {medians[1] / medians[0]:.1f} times as long as {small.name}")


if __name__ == "__main__":
    main()
