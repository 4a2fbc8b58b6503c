"""What `summarize`, `compare` and `Summary.load` give can show itself, whichever way it was made."""

import pickle
from pathlib import Path

import pytest
from support import DATA, unpack
from traces import ranks_in_lock_step

import stepsight

STORED = DATA / "summary-v1.json"
WAYS = {
    "capture": lambda: stepsight.summarize(unpack("gpt-graph-opaque.sqlite")),
    "ranks": lambda: stepsight.summarize(*ranks_in_lock_step(2, lambda rank, step: (1, 10))),
    "stored": lambda: stepsight.summarize(STORED),
    "loaded": lambda: stepsight.Summary.load(STORED),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_summary_shows_saves_and_pickles(way):
    summary = WAYS[way]()
    assert isinstance(summary, stepsight.Summary)
    assert "recorded by" in repr(summary)
    assert summary.to_html().startswith("<!doctype html>") and "<!doctype" not in summary._repr_html_()
    assert stepsight.Summary.load(summary.save(Path())[0]) == summary == pickle.loads(pickle.dumps(summary))


def test_a_comparison_shows_and_pickles():
    comparison = stepsight.compare(STORED, stepsight.Summary.load(STORED))
    assert repr(comparison).startswith("No clear change")
    assert comparison.to_html().startswith("<!doctype html>") and "<!doctype" not in comparison._repr_html_()
    assert pickle.loads(pickle.dumps(comparison)) == comparison
