"""Control characters in a user's text never reach the terminal."""

import json
import logging
import re
import shutil

import pytest
from support import DATA, STEPSIGHT, run

from stepsight.system.messages import debug, say, warn

NAME = "a\x1b]0;b\x07\r\x7f\x9b2J\u202eé"
SHOWN = "a?]0;b????2J?é"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.mark.parametrize(
    "words",
    [
        ("summarize", NAME),
        ("compare", NAME, NAME),
        ("view", NAME),
        ("dcgm", "read", NAME),
        ("run", "--tool", "torch", "--", NAME),
        ("run", "--dry-run", "--tool", "torch", "--", "echo", NAME),
    ],
    ids=["summarize", "compare", "view", "dcgm", "run", "dry-run"],
)
def test_a_command_shows_a_name_without_its_control_characters(words):
    done = run(*STEPSIGHT, *words, status=0 if "--dry-run" in words else 2)
    assert SHOWN in done.stdout + done.stderr
    assert not CONTROL.search(done.stdout + done.stderr)


def test_json_keeps_the_name_as_escapes():
    name = f"{NAME}.sqlite.xz"
    shutil.copy(DATA / "gpt-bf16.sqlite.xz", name)
    printed = run(*STEPSIGHT, "summarize", name, "--json").stdout
    assert json.loads(printed)["source"]["file"] == name
    assert not CONTROL.search(printed)


def test_a_jobs_messages_and_tracebacks_keep_only_their_line_breaks(capsys, monkeypatch):
    monkeypatch.setenv("STEPSIGHT_DEBUG", "1")
    say(f"first\n  Saved in {NAME}")
    warn("a raw byte: \udc9b")
    debug("it failed.", ValueError(NAME))
    assert capsys.readouterr().err.splitlines() == [
        "stepsight: first",
        f"  Saved in {SHOWN}",
        "stepsight: warning: a raw byte: ?",
        "stepsight: debug: it failed.",
        f"ValueError: {SHOWN}",
    ]


def test_the_jobs_own_log_handler_gets_none_either(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stepsight"), "handlers", [caplog.handler])
    warn(NAME)
    assert caplog.messages == [SHOWN]
