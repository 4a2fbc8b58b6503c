"""A new built-in tracker, made just as the manual says, in a copy of the source."""

import json
import re
import shutil
from pathlib import Path

from exporter import FIGURES
from support import PYTHON, ROOT, headline_step_ms, run, script, windows

JOB = """
    import time, stepsight
    for _ in stepsight.Profiler(skip=10, count=2, trackers=["jsonl"]).steps(range(30)):
        time.sleep(0.1)
"""


def test_one_file_and_one_line_give_a_tracker_that_gets_windows_and_live_readings(live_source):
    section = (ROOT / "docs/how-it-works.md").read_text().partition("## Adding a built-in tracker")[2]
    new_file, registry = map(Path, re.findall(r"`(src/\S+\.py)`", section))
    module, line = re.findall(r"(?s)```\w+\n(.*?)```", section)
    shutil.copytree(ROOT / "src/stepsight", "src/stepsight")
    copy = {"PYTHONPATH": str(Path("src").absolute())}
    assert "'jsonl' is not a tracker" in run(PYTHON, script(JOB), env=copy, status=1).stderr

    new_file.write_text(module)
    registry.write_text(registry.read_text().replace("BUILT_IN_TRACKERS = {\n", "BUILT_IN_TRACKERS = {\n" + line))
    assert "stepsight: warning" not in run(PYTHON, script(JOB), env=copy).stderr

    rows = [json.loads(row) for row in Path("stepsight-out/figures.jsonl").read_text().splitlines()]
    (summary,) = windows()
    logged = [(row["step"], row["stepsight/step_ms"]) for row in rows if "stepsight/step_ms" in row]
    assert logged == [(10, headline_step_ms(summary))]
    last = [row for row in rows if "stepsight/live/seconds" in row][-1]
    assert (last["step"], last["stepsight/live/tensor_active_pct"]) == (29, FIGURES["tensor_active_pct"])
