"""The first seeds of the differential run on the host."""

from collections import Counter

import pytest

from differential import host
from differential.cases import KINDS


@pytest.mark.parametrize(("kind", "count"), [("kernels", 100), ("graphs", 30), ("gradients", 20)])
def test_the_first_cases_show_no_mismatch(kind, count):
    tally = Counter()
    for seed in range(count):
        KINDS[kind](host, seed, tally)
    assert tally.total() > 10 * count
