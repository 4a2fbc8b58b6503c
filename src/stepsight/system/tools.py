"""Finding NVIDIA's tools, and running them without showing them the job's secrets."""

from __future__ import annotations

import functools
import glob
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError
from stepsight.system.detached import start_detached
from stepsight.system.watchdog import WATCHED

# nsys copies its own environment into a report. Whole names only: a prefix would let NCCL_MY_TOKEN through.
ALLOWED_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HOME",
    "LANG",
    "LC_ALL",
    "LD_LIBRARY_PATH",
    "PATH",
    "TMPDIR",
    "USER",
    WATCHED,
)

INSTALL_HINTS = {
    "nsys": "Install Nsight Systems (Nsight Compute also ships an nsys), or set STEPSIGHT_NSYS to its path.",
    "ncu": "Install Nsight Compute, or set STEPSIGHT_NCU to its path.",
}
LIBDW_HINT = "nsys needs libdw.so.1 to write a report: install libdw1 (Debian, Ubuntu) or elfutils-libs (RHEL)."
COUNTERS_HINT = (
    "Counters need root, the SYS_ADMIN capability (docker run --cap-add SYS_ADMIN) or the driver option "
    "NVreg_RestrictProfilingToAdminUsers=0, and a Turing or later GPU whose counters no other tool holds."
)

_COMPUTE_FOLDERS = ("/opt/nvidia/nsight-compute/*", "/usr/local/cuda*/nsight-compute*", "{prefix}/nsight-compute*")
_USUAL_PLACES = {
    "nsys": (
        "/usr/local/cuda*/bin/nsys",
        "/opt/nvidia/nsight-systems*/*/bin/nsys",
        *(f"{folder}/host/target-linux-*/nsys" for folder in _COMPUTE_FOLDERS),
    ),
    "ncu": ("/usr/local/cuda*/bin/ncu", *(f"{folder}/ncu" for folder in _COMPUTE_FOLDERS)),
}
INJECTED = ("LD_PRELOAD", "NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH")


def find_tool(name: str) -> str:
    """Look in STEPSIGHT_<NAME>, then PATH, then the usual install folders, newest version first."""
    variable = f"STEPSIGHT_{name.upper()}"
    if chosen := os.environ.get(variable):
        if found := shutil.which(os.path.expanduser(chosen)):
            return os.path.abspath(found)
        raise StepsightError(f"{variable} is {chosen}, where there is no executable {name}. Correct or unset it.")
    if found := shutil.which(name):
        return os.path.abspath(found)
    prefix = glob.escape(os.environ.get("CONDA_PREFIX", sys.prefix))
    for pattern in _USUAL_PLACES[name]:
        paths = [path for path in glob.glob(pattern.format(prefix=prefix)) if os.access(path, os.X_OK)]
        if paths:
            return max(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path)])
    raise StepsightError(f"{name} was not found. {INSTALL_HINTS[name]}")


def tool_environment() -> dict[str, str]:
    """The few variables that nsys and ncu may see."""
    return {name: os.environ[name] for name in ALLOWED_VARIABLES if name in os.environ}


def own_python_path() -> str:
    """PYTHONPATH for a helper process. The script's folder goes last, so that its files shadow no module."""
    return os.pathsep.join(map(os.path.abspath, sys.path[1:] + sys.path[:1]))


def helper_environment() -> dict[str, str]:
    """The environment for one of stepsight's own Python processes, which no profiler should follow."""
    environment = {name: value for name, value in os.environ.items() if name not in INJECTED}
    return environment | {"PYTHONPATH": own_python_path(), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def start_helper(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run one of stepsight's modules beside the job, at a low priority."""
    command = [sys.executable, "-W", "ignore", "-m", module, *arguments]
    options.setdefault("stdout", subprocess.DEVNULL)
    return start_detached(command, low_priority=True, **options)


def run_tool(*command: str, timeout: float, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a short command. Both of its streams come back in `stdout`."""
    try:
        tool = start_detached(
            list(command),
            env=tool_environment() if env is None else env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise StepsightError(f"{command[0]} could not be run: {error.strerror}.") from None
    with tool:
        try:
            output = tool.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            raise StepsightError(f"{command[0]} did not answer within {timeout:g} s.") from None
        finally:
            kill_group(tool)
    return subprocess.CompletedProcess(command, tool.returncode, output)


def kill_group(leader: subprocess.Popen[Any]) -> None:
    """Kill a process and its group, unless it has ended. A tool is often a shell script around the real one."""
    if leader.returncode is None:
        with suppress(AttributeError, OSError):
            os.killpg(leader.pid, signal.SIGKILL)
        leader.kill()
        leader.wait()


def error_sentence(output: str) -> str:
    """A tool's complaint as one sentence, without its progress bars and usage text."""
    noise = ("usage:", "Try '", "See the user guide", "[", "Processing", "Generating", "Collecting")
    lines = [line.strip() for line in output.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith(noise))[:400]
    return (text.rstrip(".:") or "It gave no reason") + "."


def known_options(tool: str, *options: str) -> list[str]:
    """Those of the options that this version of the tool takes."""
    usage = _usage(tool)
    return [option for option in options if option.partition("=")[0] + " " in usage]


@functools.cache
def _usage(tool: str) -> str:
    return run_tool(tool, "--help", timeout=30).stdout


def nsys_path(path: Path) -> str:
    """Escape a path, since nsys and ncu expand % patterns in the names of their outputs."""
    return str(path).replace("%", "%%")
