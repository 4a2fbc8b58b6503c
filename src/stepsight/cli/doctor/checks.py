"""The checks behind `stepsight doctor`. None of them uses the network or changes a setting."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from stepsight.errors import StepsightError
from stepsight.launcher import working_nsys
from stepsight.live import nvml
from stepsight.live.dcgm import holder as dcgm_holder
from stepsight.live.dcgm.source import shown
from stepsight.report.summary import Summary
from stepsight.summary import SUMMARY_FILE
from stepsight.system.switches import disabled
from stepsight.system.tools import COUNTERS_HINT, INSTALL_HINTS, LIBDW_HINT, error_sentence, find_tool, run_tool
from stepsight.system.versions import too_old
from stepsight.trackers.wandb.login import has_wandb_key, wandb_setting

_PROBE_TIMEOUT_S = 180
_TORCH_PROBE = "import torch; print(torch.__version__, torch.version.cuda, torch.cuda.is_available())"
_JOB_PROBE = """
import sys, time, stepsight
if gpu := sys.argv[1] == "True":
    import torch
    x = torch.ones(1024, 1024, device="cuda")
with stepsight.Profiler(skip=1, count=2, trackers=[]) as profiler:
    for _ in profiler.steps(range(3)):
        if gpu:
            x + x
        time.sleep(0.02)
"""


class Check(NamedTuple):
    """One row of the doctor's output."""

    name: str
    status: Literal["ok", "warn", "fail"]  # warn: absent or old, and stepsight works without it. fail: broken.
    found: str
    remedy: str = ""


def run_checks() -> Iterator[Check]:
    if disabled():
        yield Check("stepsight", "warn", "STEPSIGHT_DISABLE is set, so jobs record nothing.", "Unset it.")
    gpu = _gpu()
    yield gpu
    torch, has_cuda = _torch(gpu.status == "ok")
    yield torch
    yield _lightning()
    yield _transformers()
    nsys = _tool("nsys")
    yield nsys
    trial = list(_trial_window(has_cuda)) if nsys.status == "ok" else []
    yield from trial
    yield dcgm_check(sampled=any(check.name == "GPU counters" and check.status == "ok" for check in trial))
    yield live_check()
    yield _tool("ncu")
    yield _wandb()


def _gpu() -> Check:
    import pynvml

    try:
        pynvml.nvmlInit()
        names = [pynvml.nvmlDeviceGetName(card) for card in nvml.usable_cards(pynvml)]
        found = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        if found:
            return Check("GPU", "ok", f"{found}, driver {pynvml.nvmlSystemGetDriverVersion()}")
        why = "the driver lists none that this process may use"
    except pynvml.NVMLError as error:
        why = str(error)
    remedy = (
        "Install NVIDIA's driver, or start the container with --gpus all. Without a GPU, only CPU times are recorded."
    )
    return Check("GPU", "warn", f"No NVIDIA GPU ({why}).", remedy)


def _torch(has_gpu: bool) -> tuple[Check, bool]:
    if not _version("torch"):
        return Check("torch", "warn", "Not installed; captures can still be summarized.", "pip install torch"), False
    done = _python("-c", _TORCH_PROBE)
    if done.returncode:
        return Check("torch", "fail", f"It can't be imported: {_last_line(done.stderr)}", "Reinstall torch."), False
    version, cuda, usable = _last_line(done.stdout).split()
    found = f"{version}, " + ("built without CUDA" if cuda == "None" else f"CUDA {cuda}")
    if has_gpu and usable != "True":
        remedy = "Install a CUDA build that the driver supports, and check CUDA_VISIBLE_DEVICES."
        return Check("torch", "fail", f"{found}: it can't use the GPU.", remedy), False
    if old := too_old("torch", version):
        return Check("torch", "warn", old, "pip install --upgrade torch"), usable == "True"
    return Check("torch", "ok", found), usable == "True"


def _lightning() -> Check:
    return _framework("Lightning", "lightning", "pytorch-lightning")


def _transformers() -> Check:
    return _framework("transformers", "transformers", "accelerate")


def _framework(title: str, *packages: str) -> Check:
    found = {name: version for name in packages if (version := _version(name))}
    if not found:
        return Check(title, "warn", "Not installed; only the callback needs it.", f"pip install {packages[0]}")
    for name, version in found.items():
        if old := too_old(name, version):
            return Check(title, "warn", old, f"pip install --upgrade {name}")
    return Check(title, "ok", ", ".join(f"{name} {version}" for name, version in found.items()))


def _tool(name: str) -> Check:
    try:
        path = find_tool(name)
    except StepsightError as error:
        found, _, remedy = str(error).partition(". ")
        return Check(name, "fail" if os.environ.get(f"STEPSIGHT_{name.upper()}") else "warn", f"{found}.", remedy)
    try:
        done = run_tool(path, "--version", timeout=30)
    except StepsightError as error:
        return Check(name, "fail", str(error), INSTALL_HINTS[name])
    version = re.search(r"\d{4}\.\d[\d.]*", done.stdout)
    if done.returncode or not version:
        return Check(name, "fail", f"{path} doesn't work: {error_sentence(done.stdout)}", INSTALL_HINTS[name])
    if old := too_old(name, version[0]):
        return Check(name, "warn", f"{old} It is at {path}.", INSTALL_HINTS[name])
    return Check(name, "ok", f"{version[0]} at {path}")


def _trial_window(has_cuda: bool) -> Iterator[Check]:
    """Record a tiny job with `stepsight run`, which shows what nsys can really do here."""
    try:
        working_nsys()
    except StepsightError as error:
        yield Check("nsys report", "fail", "nsys can't make a report here.", str(error))
        return
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        job = (sys.executable, "-c", _JOB_PROBE, str(has_cuda))
        done = _python("-m", "stepsight", "run", "--out-dir", folder, "--", *job)
        summary = next((Summary.load(file) for file in Path(folder).glob(f"*/{SUMMARY_FILE}")), None)
    if summary is None or summary.source.tool != "nsys" or (has_cuda and not summary.gpu.kernel_count):
        warnings = re.findall(r"stepsight: warning: (?!GPU counters)(.*)", done.stderr)
        if warnings:
            why = warnings[0]
        elif summary is None:
            why = _last_line(done.stderr)
        else:
            why = "It recorded no kernel."
        remedy = f"Use an nsys at least as new as the driver, with a writable TMPDIR. {LIBDW_HINT}"
        yield Check("nsys report", "fail", f"A trial window failed: {why}", remedy)
        return
    kernels = ", with its kernels" if has_cuda else ""
    yield Check("nsys report", "ok", f"A trial window was recorded and read{kernels}.")
    if summary.tensor.active_pct is not None:
        yield Check("GPU counters", "ok", "They were sampled in the trial window.")
    else:
        why = next((note for note in summary.notes if "counters" in note), "There was no GPU work to sample.")
        yield Check("GPU counters", "warn", why, COUNTERS_HINT)


def dcgm_check(sampled: bool) -> Check:
    if not (holders := dcgm_holder.find_holders()):
        return Check("DCGM", "ok", "None of its processes is visible. A container can't see processes outside it.")
    if sampled:
        names = ", ".join(dict.fromkeys(holder.program for holder in holders))
        return Check("DCGM", "ok", f"Running: {names}. The trial window could still read the counters.")
    found = f"{dcgm_holder.describe(holders)} Nsight can't share them."
    return Check("DCGM", "warn", found, dcgm_holder.remedy(holders))


def live_check() -> Check:
    support = nvml.gpm_support()
    lacking = ", ".join(name for name, has_gpm in support.items() if not has_gpm)
    if support and not lacking:
        return Check("live counters", "ok", f"From NVML's performance metrics (GPM), on {', '.join(support)}.")
    if url := os.environ.get("STEPSIGHT_DCGM_URL"):
        return Check(
            "live counters", "ok", f"From the exporter at {shown(url)} (not tried; `stepsight dcgm read` does)."
        )
    why = (
        f"No source on {lacking}: NVML's performance metrics (GPM) need a Hopper or later GPU."
        if lacking
        else "No source, since there is no GPU."
    )
    remedy = "On a GPU without GPM, run dcgm-exporter and give its address as dcgm_url= or STEPSIGHT_DCGM_URL."
    return Check("live counters", "warn", why, remedy)


def _wandb() -> Check:
    if not (version := _version("wandb")):
        return Check("W&B", "warn", "Not installed, so results stay on disk.", "pip install wandb")
    if old := too_old("wandb", version):
        return Check("W&B", "warn", old, "pip install --upgrade wandb")
    mode = wandb_setting("mode")
    if mode == "disabled":
        return Check("W&B", "warn", f"wandb {version}, disabled.", "Unset WANDB_MODE, or run `wandb enabled`.")
    if mode in ("offline", "dryrun"):
        return Check("W&B", "ok", f"wandb {version}, offline; `wandb sync` uploads its runs.")
    if not has_wandb_key():
        return Check(
            "W&B", "warn", f"wandb {version}, with no API key.", "Run `wandb login`, or set WANDB_MODE=offline."
        )
    return Check("W&B", "ok", f"wandb {version}, with an API key (not tried against the server).")


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if name not in ("STEPSIGHT_DISABLE", "RANK")}
    try:
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"It took over {_PROBE_TIMEOUT_S} s.")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
