"""stepsight's helpers give way to the job for the CPU, also where Linux shares it between sessions first."""

import subprocess
from pathlib import Path

import pytest
from support import script, wait_for

from stepsight.system.tools import run_tool, start_helper

pytestmark = pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="needs Linux with autogroups")

# The pauses let the parent set the priority, which an ordinary user may do once in 0.1 s.
PRINT_NICE_VALUES = "sleep 0.2; echo $(nice) $(cut -d ' ' -f 3 /proc/self/autogroup)"
HELPER = f"""
    import os
    from stepsight.system.tools import run_tool

    os.system({PRINT_NICE_VALUES!r})
    print(run_tool("sh", "-c", {PRINT_NICE_VALUES!r}, timeout=60).stdout)
"""


def test_a_helper_and_its_tools_give_way_and_the_job_keeps_its_priority():
    def nice_values():
        return start_helper("helper", stdout=subprocess.PIPE).communicate()[0].split()

    script(HELPER, "helper.py")
    jobs_own = Path("/proc/self/autogroup").read_text()
    wait_for(lambda: nice_values() == [b"10"] * 4, timeout=20)  # Another test may have taken that one turn.
    assert Path("/proc/self/autogroup").read_text() == jobs_own


def test_a_tool_that_the_job_waits_for_does_not_give_way():
    assert run_tool("sh", "-c", PRINT_NICE_VALUES, timeout=60).stdout.split()[1] == "0"
