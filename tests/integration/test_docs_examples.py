"""The manual's whole programs run."""

import json
import re
from pathlib import Path

from support import PYTHON, ROOT, run, script


def test_the_example_of_a_tracker():
    section = (ROOT / "docs/trackers.md").read_text().partition("## Adding a tracker")[2]
    run(PYTHON, script(re.search(r"(?s)```python\n(.*?)```", section)[1]))
    assert json.loads(Path("windows.jsonl").read_text())["step"] == 2
