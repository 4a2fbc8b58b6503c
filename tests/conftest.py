import os
import secrets

import pytest
from support import StandIn

from stepsight import StepsightError
from stepsight.tools import find_tool


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with W&B offline and none of the developer's settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("WANDB_", "STEPSIGHT_")) and name not in ("STEPSIGHT_NSYS", "STEPSIGHT_NCU"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for kind in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / f"wandb-{kind.lower()}"))


@pytest.fixture
def token():
    """A secret to plant."""
    return f"tok{secrets.token_hex(12)}"


def _tool(name):
    try:
        return find_tool(name)
    except StepsightError as error:
        return pytest.fail(str(error)) if os.environ.get("CI") else pytest.skip(str(error))


@pytest.fixture
def nsys():
    return _tool("nsys")


@pytest.fixture
def ncu():
    return _tool("ncu")


@pytest.fixture
def stand_in(ncu, monkeypatch):
    """Puts a stand-in for ncu's measuring in place. Call it to change its settings."""
    tools = StandIn(ncu)
    monkeypatch.setenv("STEPSIGHT_NCU", tools.path)
    return tools
