"""docs/reference.md and docs/how-it-works.md keep in step with the code."""

import inspect
import re

import pytest
import typer.main
from support import ROOT

import stepsight
from stepsight.cli import app
from stepsight.config.options import ServerOptions
from stepsight.config.settings import OVERRIDDEN_BY_VARIABLES, variable_for
from stepsight.config.signatures import list_options
from stepsight.frontends.callback import BaseCallback
from stepsight.frontends.serving.decorator import Profiled
from stepsight.report.comparison import Comparison

SOURCE = ROOT / "src" / "stepsight"
REFERENCE = (ROOT / "docs/reference.md").read_text()
# stepsight sets these for its own processes.
PRIVATE_NAMES = ("LAUNCH", "STEPS", "MAX_DISK_GB", "WATCHED", "WATCHDOG_FOLDER", "ENDS_WITH_WORKERS")


def section(heading):
    return REFERENCE.partition(f"# {heading}\n")[2].partition("\n#")[0]


def first_cells(heading):
    return re.findall(r"(?m)^\| `([^`]*)`", section(heading))


def commands(command, name="stepsight"):
    if children := getattr(command, "commands", None):
        return {
            key: value for word, each in children.items() for key, value in commands(each, f"{name} {word}").items()
        }
    return {name: command}


def test_the_public_names():
    callbacks = {f"stepsight.{module}.StepsightCallback" for module in ("lightning", "huggingface")}
    listed = {cell.partition("(")[0] for cell in first_cells("Python")}
    assert listed == {f"stepsight.{name}" for name in stepsight.__all__} | callbacks


@pytest.mark.parametrize("name", ["annotate", "summarize", "compare"])
def test_a_functions_parameters(name):
    (cell,) = [cell for cell in first_cells("Python") if cell.startswith(f"stepsight.{name}(")]
    assert re.findall(r"\w+", cell)[2:] == list(inspect.signature(getattr(stepsight, name)).parameters)


@pytest.mark.parametrize(
    ("heading", "classes"),
    [("Front ends", [stepsight.Profiler, BaseCallback, Profiled]), ("Results", [stepsight.Summary, Comparison])],
)
def test_the_members(heading, classes):
    members = {
        name
        for each in classes
        for name in dir(each)
        if not name.startswith("_") and name not in getattr(each, "__struct_fields__", ())
    }
    assert {cell.partition("(")[0] for cell in first_cells(heading)} == members


def test_the_options_with_their_defaults_and_descriptions():
    options = list_options(ServerOptions).values()
    rows = [line for line in section("Options").splitlines() if line.startswith("| `")]
    assert rows == [f"| `{each.name}` | `{each.default!r}` | {each.description} |" for each in options]


def test_the_commands_and_their_flags():
    found = commands(typer.main.get_command(app))
    assert re.findall(r"(?m)^### (stepsight .*)", REFERENCE) == list(found)
    for name, command in found.items():
        flags = {
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("--")
        }
        assert set(re.findall(r"`(--[a-z-]+)", section(name))) == flags, name


def test_the_variables():
    in_source = {name for file in SOURCE.rglob("*.py") for name in re.findall(r"STEPSIGHT_[A-Z_]+", file.read_text())}
    used = in_source | set(map(variable_for, OVERRIDDEN_BY_VARIABLES))
    assert set(re.findall(r"STEPSIGHT_[A-Z_]+", section("Environment variables"))) == used - set(
        map(variable_for, PRIVATE_NAMES)
    )


@pytest.mark.parametrize("page", ["how-it-works.md", "development.md"])
def test_the_source_files_that_a_page_names_exist(page):
    text = (ROOT / "docs" / page).read_text().partition("## Adding a finding")[0]  # The rest names new files.
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert len(named) > 10
    assert [name for name in named if not ((SOURCE / name).exists() or (ROOT / name).exists())] == []
