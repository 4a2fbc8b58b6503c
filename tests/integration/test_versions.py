"""The oldest versions supported: that every place agrees on them, and what is said of older ones."""

import re
from pathlib import Path

import pytest
from oldest import PACKAGES, PINS
from support import PYTHON, ROOT, executable, run

from stepsight.cli.doctor import checks as doctor
from stepsight.system.versions import OLDEST, too_old


def test_the_floors_are_those_that_are_tested_and_documented():
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    assert all(floors[name] == OLDEST[name] for name in ("lightning", "transformers", "accelerate", "wandb"))
    assert all(PINS[name] in (OLDEST[name], f"{OLDEST[name]}.0") for name in PACKAGES)
    page = (ROOT / "docs/versions.md").read_text()
    for name, version in OLDEST.items():
        assert re.search(rf"(?m)^\|[^|]*`{name}`[^|]*\| {re.escape(version)} \|", page), name


@pytest.mark.parametrize(
    ("version", "old"), [("0.19.9", True), ("0.9.100", True), ("0.19.10", False), ("0.20.0rc1", False), ("dev", False)]
)
def test_versions_are_compared_by_number(version, old):
    assert bool(too_old("wandb", version)) == old


@pytest.mark.parametrize(
    ("name", "says", "status"),
    [
        ("nsys", "NVIDIA Nsight Systems version 2024.3.2.0", "warn"),
        ("nsys", "NVIDIA Nsight Systems version 2025.1.1.0", "ok"),
        ("ncu", "Copyright (c) 2018-2024 NVIDIA Corporation\nVersion 2024.3.2.0 (build 1)", "warn"),
    ],
)
def test_doctor_names_a_tool_that_is_too_old(name, says, status, monkeypatch):
    monkeypatch.setenv(f"STEPSIGHT_{name.upper()}", executable(name, f"echo '{says}'"))
    found = doctor._tool(name)
    assert (found.status, "is older than" in found.found) == (status, status == "warn")


def test_doctor_names_a_package_that_is_too_old(monkeypatch):
    assert (doctor._lightning().status, doctor._transformers().status, doctor._wandb().status) == ("ok", "ok", "ok")
    old = {"pytorch-lightning": "1.9.5", "transformers": "4.45.2", "torch": "2.2.2", "wandb": "0.16.6"}
    monkeypatch.setattr(doctor, "_version", old.get)
    monkeypatch.setattr(doctor, "_TORCH_PROBE", "print('2.2.2+cpu None False')")
    assert "torch 2.2.2+cpu is older than 2.4" in doctor._torch(has_gpu=False)[0].found
    assert "transformers 4.45.2 is older than 4.47" in doctor._transformers().found
    assert "pytorch-lightning 1.9.5 is older than 2.3" in doctor._lightning().found
    assert "wandb 0.16.6 is older than 0.19.10" in doctor._wandb().found


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_doctor_sees_the_mode_that_wandbs_own_command_set(mode, monkeypatch):
    run(PYTHON, "-m", "wandb", mode)
    monkeypatch.delenv("WANDB_MODE")
    assert f", {mode}" in doctor._wandb().found


def test_doctor_finds_the_key_of_the_server_that_wandb_would_use():
    default = run(PYTHON, "-c", "import wandb; print(wandb.Settings().base_url)").stdout.strip()
    assert not doctor.has_wandb_key()
    Path("netrc").write_text(f"machine {default.removeprefix('https://')} login user password {'k' * 40}\n")
    assert doctor.has_wandb_key()

    Path("wandb-config").mkdir(exist_ok=True)
    Path("wandb-config/settings").write_text("[default]\nbase_url = https://own.invalid:8443\n")
    assert not doctor.has_wandb_key()
    Path("netrc").write_text(f"machine own.invalid:8443 login user password {'k' * 40}\n")
    assert doctor.has_wandb_key()
