"""A short, seeded run of fuzz.py."""

import pytest
from fuzz import KINDS, try_one


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_files_are_read_or_refused(kind, ncu):
    assert sum(try_one(kind, seed) for seed in range(20)) >= 3
