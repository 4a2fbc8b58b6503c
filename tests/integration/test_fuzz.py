"""A short, seeded run of fuzz.py."""

import pytest
from fuzz import KINDS, try_one


# An nsys report differs each time that it is recorded, so its seeds don't repeat.
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"nsys-report"}))
def test_mutated_files_are_read_or_refused(kind, ncu):
    seeds = range(20 if kind in ("trace", "export", "summary", "ncu-csv") else 100)
    assert sum(try_one(kind, seed) for seed in seeds) >= 3
