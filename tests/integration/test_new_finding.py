"""The steps for adding a finding in docs/how-it-works.md, followed to the letter on a copy of the package."""

import json
import os
import re
import shutil
import textwrap
from pathlib import Path

from support import ROOT, STEPSIGHT, run
from traces import kernel, own

TITLE = "The optimizer is slow"


def add_the_documented_finding():
    section = (ROOT / "docs/how-it-works.md").read_text().partition("## Adding a finding")[2].partition("\n## ")[0]
    rule_file, registry = map(Path, re.findall(r"`(src/\S+\.py)`", section))
    rule, line = map(textwrap.dedent, re.findall(r"(?s)```\w+\n(.*?) *```", section))
    assert line.count("\n") == 1
    shutil.copytree(ROOT / "src", "src")
    assert not rule_file.exists()
    rule_file.write_text(rule)
    registry.write_text(registry.read_text().replace("RULE_MODULES = (\n", f"RULE_MODULES = (\n    {line}"))


def write_trace(name, phase):
    events = own("step", 0, 10, 0) + own(phase, 0, 10) + kernel(0.001, 0.001, 8.001)
    Path(name).write_text(json.dumps({"traceEvents": events}))
    return name


def test_one_file_and_one_line_show_a_finding_everywhere():
    add_the_documented_finding()
    env = {"PYTHONPATH": os.pathsep.join((str(Path("src").absolute()), os.environ["PYTHONPATH"]))}
    slow, fixed = write_trace("slow.json", "optimizer"), write_trace("fixed.json", "forward")

    first = json.loads(run(*STEPSIGHT, "summarize", slow, "--json", env=env).stdout)["findings"][0]
    assert (first["id"], first["lost_ms"], first["evidence"]) == ("slow-optimizer", 4, {"optimizer_ms": 8})

    text = run(*STEPSIGHT, "summarize", slow, "--html", "page.html", env=env).stdout
    assert f"1. {TITLE} (4.00 ms per step" in text and "Its kernels take 8.00 ms per step." in text
    assert TITLE in Path("page.html").read_text() and "<code>fused=True</code>" in Path("page.html").read_text()

    text = run(*STEPSIGHT, "compare", slow, fixed, "--html", "change.html", env=env).stdout
    assert re.search(rf"{TITLE} +4.00 ms +- +fixed", text)
    assert TITLE in Path("change.html").read_text()
