import pytest

from headway.bench.settings import DEFAULT_MIX, BenchError, RequestClass, parse_mix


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
