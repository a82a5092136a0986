import statistics
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from headway.bench.settings import DEFAULT_MIX, BenchError, RequestClass, Traffic, parse_mix


def test_default_mix_is_interactive_and_bulk():
    assert parse_mix(DEFAULT_MIX) == [
        RequestClass("interactive", 0.8, 64, 32, ttft_ms=500, tpot_ms=100),
        RequestClass("bulk", 0.2, 768, 128, priority=10, total_ms=120_000),
    ]


def test_shares_are_weights():
    assert [each.share for each in parse_mix(["a:in=1,out=1,share=3", "b: in=1, out=1"])] == [0.75, 0.25]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("in=1,out=1", "a name and a colon"),
        ("a\x1b:in=1,out=1", "a name and a colon"),
        ("a:in=1", "out is missing"),
        ("a:in=0,out=1", "in must be from 1"),
        ("a:in=1.5,out=1", "in must be an integer"),
        ("a:in=1,out=1,in=2", "in is given twice"),
        ("a:in=1,out=1,ttft=5", "'ttft' is not one of the keys"),
        ("a:in=1,out=1,share=0", "share must be a number above 0"),
        ("a:in=1,out=1,tpot_ms=nan", "tpot_ms must be a number above 0"),
        ("a:in=1,out=1,total_ms=2s", "total_ms must be a number above 0"),
        ("taken:in=1,out=1", "Two classes are named 'taken'"),
    ],
)
def test_bad_class_is_an_error_that_names_the_cause(spec, cause):
    with pytest.raises(BenchError, match=cause):
        parse_mix(["taken:in=1,out=1", spec])


def arrivals(rate, duration_s=1, min_requests=50, seed=0):
    return Traffic(parse_mix(DEFAULT_MIX), duration_s, min_requests, seed).arrivals(rate)


@pytest.mark.parametrize(("rate", "interactive", "bulk"), [(0.2, 40, 10), (200, 160, 40), (53, 48, 12)])
def test_count_and_shares_are_exact(rate, interactive, bulk):
    names = Counter(arrival.request_class.name for arrival in arrivals(rate))
    assert names == {"interactive": interactive, "bulk": bulk}


def test_another_rate_scales_the_same_pattern():
    slow, fast = arrivals(1), arrivals(4)
    assert [each.request_class for each in slow] == [each.request_class for each in fast]
    assert [each.at_s / 4 for each in slow] == pytest.approx([each.at_s for each in fast])


@pytest.mark.parametrize("count", [1, 7, 50, 87])
def test_second_half_repeats_the_first(count):
    planned = arrivals(2, duration_s=0, min_requests=count)
    half = len(planned) // 2
    assert len(planned) >= count
    assert planned[half:] == [replace(each, at_s=each.at_s + half / 2) for each in planned[:half]]


def test_seed_chooses_the_pattern():
    assert arrivals(1, seed=1) == arrivals(1, seed=1) != arrivals(1, seed=-1)


def test_gaps_are_exponential():
    gaps_s = [after.at_s - before.at_s for before, after in pairwise(arrivals(10, duration_s=500))]
    assert statistics.mean(gaps_s) == pytest.approx(0.1, rel=0.01)
    assert statistics.stdev(gaps_s) == pytest.approx(0.1, rel=0.05)
