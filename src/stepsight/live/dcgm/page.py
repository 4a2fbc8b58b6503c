"""Each GPU's figures from a dcgm-exporter page. A job reads one every few seconds, so this stays cheap."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stepsight.errors import StepsightError
from stepsight.live.dcgm.fields import BY_NAME, FIELDS
from stepsight.live.dcgm.source import as_text, fetch, is_url, read_file, shown

MAX_PAGE_MIB = 64

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
# Not anchored: in a terminal's record, a prompt or curl's progress meter can come first on the line.
_SAMPLE = re.compile(r'((?:DCGM_FI|dcgm)_\w{1,80}) ?\{(\s*\w+ ?= ?"[^\r\n]*)')
_REST = re.compile(
    r"(.*)\}[ \t]*([-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf))(?:[ \t]+(\d+(?:\.\d+)?))?(?:\s|$)", re.I
)
_LABEL = re.compile(r'\b(\w+) ?= ?"([^"\\]*(?:\\.[^"\\]*)*)"')
_COUNTERS_ROW = re.compile(r'(?<!_)DCGM_\w{1,80}[" ]*[,;\t][" ]*(gauge|counter|label)\b', re.I)
# DCGM marks a missing value with a number at or just above one of these.
_BLANK_INT32, _BLANK_FLOAT = 0x7FFFFFF0, 2.0**47
_KEY = ("host", "uuid", "index", "gpu_instance", "compute_instance")


@dataclass(frozen=True)
class GpuFigures:
    """One GPU, or one MIG instance of it. Instances have their GPU's UUID."""

    uuid: str | None = None
    gpu_instance: int | None = None
    name: str | None = None
    index: int | None = None
    host: str | None = None
    mig_profile: str | None = None
    compute_instance: int | None = None  # Set only for a part of a MIG instance, which is listed after the whole.
    utilization_pct: float | None = None
    tensor_active_pct: float | None = None
    sm_active_pct: float | None = None
    dram_active_pct: float | None = None
    pcie_rx_bytes_per_s: float | None = None
    pcie_tx_bytes_per_s: float | None = None
    sm_clock_mhz: float | None = None


@dataclass(frozen=True)
class Page:
    """An exporter's figures, and notes on those that are missing or doubtful."""

    gpus: list[GpuFigures]
    notes: list[str]


def read_page(source: str, timeout_s: float = 10) -> Page:
    """Read an exporter's URL, or a file that holds its page."""
    data = fetch(source, timeout_s, MAX_PAGE_MIB) if is_url(source) else read_file(source, MAX_PAGE_MIB)
    return parse_page(as_text(data, shown(source)), shown(source))


def is_page(text: str) -> bool:
    return _SAMPLE.search(_COLOUR.sub("", text)) is not None and _COUNTERS_ROW.search(text) is None


def parse_page(text: str, name: str) -> Page:
    text = _COLOUR.sub("", text)
    gpus: dict[tuple[object, ...], dict[str, Any]] = {}
    by_labels: dict[str, dict[str, Any] | None] = {}  # A GPU's lines all have the same labels, so parse them once.
    times: dict[tuple[int, str], float] = {}
    broken = 0
    for sample in _SAMPLE.finditer(text):
        if not (rest := _REST.match(sample[2])):
            if sample[1] in BY_NAME:
                broken += 1
            continue
        labels, value, stamp = rest.groups()
        if labels not in by_labels:
            gpu = _identity(dict(_LABEL.findall(labels)))
            by_labels[labels] = None if gpu is None else gpus.setdefault(tuple(gpu[label] for label in _KEY), gpu)
        if (gpu := by_labels[labels]) is None or (field := BY_NAME.get(sample[1])) is None:
            continue
        # A shared GPU is listed once for each pod, and Prometheus's federation keeps a departed pod's older value.
        if (time := float(stamp or 0)) >= times.get((id(gpu), field.figure), 0):
            times[id(gpu), field.figure] = time
            gpu[field.figure] = _figure(sample[1], float(value))
    if not gpus:
        raise StepsightError(f"{name}: {_why_not_a_page(text)}")
    for key, gpu in gpus.items():  # Newer exporters give the clock for the whole GPU only.
        gpu.setdefault("sm_clock_mhz", gpus.get((*key[:3], None, None), {}).get("sm_clock_mhz"))
    found = sorted((GpuFigures(**gpu) for gpu in gpus.values()), key=_order)
    notes = list(_notes(found, listed={figure for _, figure in times}))
    if broken:
        notes.append(f"{broken} of the figures' lines are cut off or hold no number, and were left out.")
    return Page(found, notes)


def _identity(labels: dict[str, str]) -> dict[str, Any] | None:
    def text(*names: str) -> str | None:
        value = next(filter(None, map(labels.get, names)), None)
        return None if value is None else re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], value)

    def number(name: str) -> int | None:
        return int(labels[name]) if re.fullmatch(r"[0-9]{1,9}", labels.get(name, "")) else None

    if text("UUID", "uuid") is None and number("gpu") is None:  # An NVSwitch or a CPU.
        return None
    return {
        "uuid": text("UUID", "uuid"),
        "gpu_instance": number("GPU_I_ID"),
        "name": text("modelName"),
        "index": number("gpu"),
        "host": text("Hostname", "hostname", "instance"),
        "mig_profile": text("GPU_I_PROFILE"),
        "compute_instance": number("GPU_CI_ID"),
    }


def _order(gpu: GpuFigures) -> tuple[str, list[int]]:
    numbers = (gpu.index, gpu.gpu_instance, gpu.compute_instance)
    return gpu.host or "", [-1 if each is None else each for each in numbers]


def _figure(name: str, value: float) -> float | None:
    field = BY_NAME[name]
    wide = field.figure.endswith("_per_s") or name.endswith("_HERTZ")  # Their real values pass the 32-bit mark.
    if not 0 <= value < (_BLANK_FLOAT if wide else _BLANK_INT32):
        return None
    if name == "DCGM_FI_DEV_GPU_UTIL_RATIO" and value > 1:  # Before DCGM 4.7 this was a name for the percentage.
        return value
    return round(value * field.names[name], 10)


def _why_not_a_page(text: str) -> str:
    if _COUNTERS_ROW.search(text):
        return "it is a counters file, not an exporter's page. Use `stepsight dcgm check` on it."
    if not text.strip():
        return "it is empty. An exporter that has just started has no figures yet; else see its log."
    return "it holds no GPU's DCGM_FI_ figures. Give dcgm-exporter's /metrics page, as a URL or a saved file."


def _notes(gpus: list[GpuFigures], listed: set[str]) -> Iterator[str]:
    absent = [field for field in FIELDS if field.figure not in listed]
    if absent:
        yield (
            f"The page lacks {', '.join(field.name for field in absent)}. The exporter serves only what its counters "
            "file lists. `stepsight dcgm counters` prints a full one, to pass to it with -f."
        )
    if "tensor_active_pct" not in listed:
        yield (
            "The profiling fields also need the SYS_ADMIN capability for the exporter (docker run --cap-add "
            "SYS_ADMIN), and a data-centre GPU, Volta or later."
        )
        if any(re.match(r"GRID |.*-\d+[ABCQ]$", gpu.name or "") for gpu in gpus):
            yield "This is a vGPU, which has no profiling fields unless its host allows them."
    for field in FIELDS:
        values = [getattr(gpu, field.figure) for gpu in gpus]
        if field not in absent and None in values:
            or_paused = ", or while its profiling is paused" if field.profiling else ""
            yield (
                f"{field.name} has no value for {values.count(None)} of {len(gpus)} GPUs. DCGM gives none where the "
                f"GPU or MIG instance lacks the field{or_paused}."
            )
        if field.figure.endswith("_active_pct") and any(value is not None and value > 100 for value in values):
            yield f"{field.name} is above 1, as can happen under MIG. It is shown as reported, but is too high."
