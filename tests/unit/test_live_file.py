"""A file of live readings, after a spreadsheet has saved it."""

import re

import pytest
from fuzz import live_file

from stepsight.live.history import is_live_file, read_live_file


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
