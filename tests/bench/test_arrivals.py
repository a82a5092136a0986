import statistics
from collections import Counter
from itertools import pairwise

import pytest

from headway.bench.settings import DEFAULT_MIX, Traffic, parse_mix


def arrivals(rate, duration_s=1, min_requests=50, seed=0):
    return Traffic(parse_mix(DEFAULT_MIX), duration_s, min_requests, seed).arrivals(rate)


@pytest.mark.parametrize(("rate", "interactive", "bulk"), [(0.2, 40, 10), (200, 160, 40), (53, 42, 11)])
def test_count_and_shares_are_exact(rate, interactive, bulk):
    names = Counter(arrival.request_class.name for arrival in arrivals(rate))
    assert names == {"interactive": interactive, "bulk": bulk}


def test_another_rate_scales_the_same_pattern():
    slow, fast = arrivals(1), arrivals(4)
    assert [each.request_class for each in slow] == [each.request_class for each in fast]
    assert [each.at_s / 4 for each in slow] == pytest.approx([each.at_s for each in fast])


def test_seed_chooses_the_pattern():
    assert arrivals(1, seed=1) == arrivals(1, seed=1) != arrivals(1, seed=-1)


def test_gaps_are_exponential():
    gaps_s = [after.at_s - before.at_s for before, after in pairwise(arrivals(10, duration_s=500))]
    assert statistics.mean(gaps_s) == pytest.approx(0.1, rel=0.01)
    assert statistics.stdev(gaps_s) == pytest.approx(0.1, rel=0.05)
