"""The fuzzer's targets on seeded random input, so that they keep working between its runs."""

import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("target", [targets.listener, targets.link, targets.messages])
def test_random_scripts_break_no_rule(target):
    rng = random.Random(1)
    for _ in range(2000):
        target(rng.randbytes(rng.randrange(200)))
