"""The heap is measured, and given back, in each kind of Python build."""

from pathlib import Path

import pytest
from support import PYTHON, run, script

from stepsight.system import memory

SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's and Ubuntu's have an address of their own for `malloc`.


@pytest.mark.parametrize("python", [PYTHON, SYSTEM_PYTHON], ids=["this", "the system's"])
def test_freed_memory_leaves_the_heap_and_the_process(python):
    if not Path(python).exists():
        pytest.skip(f"needs {python}")
    job = f"""
        import mmap, runpy
        memory = runpy.run_path({memory.__file__!r})

        def show():
            print(memory["heap_bytes"]() / 1e6, int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6)

        show()
        blocks = [bytearray(10_000) for _ in range(10_000)]
        show()
        del blocks[:-1]  # The last one keeps glibc from shrinking the heap by itself.
        memory["release_freed_memory"]()
        show()
    """
    before, full, after = ([float(mb) for mb in line.split()] for line in run(python, script(job)).stdout.splitlines())
    assert full == pytest.approx([mb + 100 for mb in before], abs=10)
    assert after == pytest.approx(before, abs=10)
