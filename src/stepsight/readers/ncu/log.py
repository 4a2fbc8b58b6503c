"""What ncu's own messages say went wrong, with the remedy."""

from __future__ import annotations

import re

from stepsight.system.tools import COUNTERS_HINT

MESSAGE = re.compile(r"==(PROF|ERROR|WARNING)==")
NO_LAUNCHES = (
    "no kernel launch matched. Check that --kernel matches a kernel's demangled name, that --launch-skip is below the "
    "number of matching launches, and that the profiled process ran GPU work while ncu was recording."
)
INTERRUPTED = (
    "the capture was interrupted, so its last launches are missing. Let ncu run to its end, or shorten it with "
    "--launch-count or --kernel."
)

_NO_ACCESS = (
    ("ERR_NVGPUCTRPERM", f"ncu may not read the GPU's counters (ERR_NVGPUCTRPERM). {COUNTERS_HINT}"),
    (
        "driver resource was unavailable|DCGM",
        "another tool holds the GPU's counters, most often DCGM or dcgm-exporter. Run `dcgmi profile --pause`, and "
        "`dcgmi profile --resume` afterwards, or stop the other profiler.",
    ),
    (
        "failed to connect to the CUDA driver|Driver could not be loaded",
        "ncu found no NVIDIA driver. Run it on a machine with a GPU, or start the container with --gpus all.",
    ),
)


def lack_of_access(output: str) -> str | None:
    errors = "\n".join(line for line in _messages(output) if line.startswith("==ERROR=="))
    return next((cause for sign, cause in _NO_ACCESS if re.search(sign, errors)), None)


def explain(output: str) -> str | None:
    """The failure that the output tells of, as the end of a sentence. None if it tells of none."""
    lines = _messages(output)
    said = "\n".join(lines)
    if cause := lack_of_access(output):
        return cause
    if "Received signal" in said:
        return INTERRUPTED
    errors = [MESSAGE.sub("", line).strip() for line in lines if line.startswith("==ERROR==")]
    if errors:
        return (
            f"ncu reported: {' '.join(dict.fromkeys(errors))[:400].rstrip('.')}. If one kernel is at fault, leave it "
            "out with --kernel. If the driver is newer than ncu, update ncu."
        )
    return NO_LAUNCHES if "No kernels were profiled" in said else None


def _messages(output: str) -> list[str]:
    """An error can follow a progress line with no line break between them."""
    return [found[0].strip() for found in re.finditer(rf"{MESSAGE.pattern}(?:(?!{MESSAGE.pattern}).)*", output)]
