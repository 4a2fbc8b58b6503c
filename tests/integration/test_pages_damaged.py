"""Many damaged copies of an export's pages: each is read, or refused."""

import random
from contextlib import suppress

from support import query, unpack

from stepsight import StepsightError, summarize
from stepsight.readers.pages import Pages


def test_damaged_pages_are_read_or_refused():
    whole, dice = (export := unpack("gpt-bf16.sqlite")).read_bytes(), random.Random(0)
    ((root,),) = query(export, "select rootpage from sqlite_master where name = 'CUPTI_ACTIVITY_KIND_KERNEL'")
    numbers = [root, *Pages(export).leaves(root)[:3]]
    for _ in range(40):
        content = bytearray(whole)
        content[(dice.choice(numbers) - 1) * 4096 + dice.randrange(dice.choice([16, 4096]))] = dice.randrange(256)
        export.write_bytes(content)
        with suppress(StepsightError):
            assert summarize(export).gpu.kernel_count
