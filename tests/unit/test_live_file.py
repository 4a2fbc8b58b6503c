"""A file of live readings, after a spreadsheet has saved it."""

import re
from pathlib import Path

import pytest
from fuzz import live_file

from stepsight.live.history import is_live_file, read_live_file
from stepsight.live.reading import Activity, Reading


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text + ",,,,\n\n",
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).replace(",", "\t"),
    ],
    ids=["bom-and-empty-rows", "german", "quoted-with-tabs"],
)
def test_it_gives_the_same_readings(resave):
    expected = read_live_file(file := live_file())
    file.write_text(resave(file.read_text()), "utf-8")
    assert (is_live_file(file), len(expected), read_live_file(file)) == (True, 3, expected)


def test_an_unfinished_line_is_named(capsys):
    (file := live_file()).write_text(file.read_text()[:-9])
    assert (len(read_live_file(file)), "line 4 has no line break" in capsys.readouterr().err) == (2, True)


def test_a_file_from_before_the_step_figures_opens_whole():
    (file := Path("live.csv")).write_text(
        "gpu,ended_at,seconds,first_step,last_step,global_step,tensor_active_pct,sm_active_pct,dram_active_pct,"
        "pcie_rx_gb_per_s,pcie_tx_gb_per_s,tensor_tflops_estimate\n"
        "GPU-1,1790000000.5,5.04,0,80,40,31.5,90.25,,1.125,0.5,300\n"
        "GPU-2,1790000000.5,5.04,0,80,40,0,0,0,0,0,\n"
    )
    gpus = {"GPU-1": Activity(31.5, 90.25, None, 1.125, 0.5, 300), "GPU-2": Activity(0, 0, 0, 0, 0)}
    assert read_live_file(file) == [Reading(gpus, 5.04, 0, 80, 40, 1790000000.5)]
