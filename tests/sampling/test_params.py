import pytest

from headway import InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", 10**400),
        ("temperature", "1"),
        ("top_p", 1.1),
        ("top_k", -2),
        ("top_k", True),
        ("min_p", -0.1),
        ("seed", 2**64),
        ("presence_penalty", 2.1),
        ("frequency_penalty", -2.1),
        ("repetition_penalty", 0),
        ("logit_bias", {"1": 1}),
        ("logit_bias", {1: 101}),
        ("logit_bias", [1]),
        ("logprobs", 21),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", 1),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", 1),
        ("ignore_eos", "yes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError, match=name) as refusal:
        SamplingParams(**{name: value})
    assert refusal.value.param == name


def test_a_lone_stop_string_is_not_split_into_letters():
    assert SamplingParams(stop="end").stop == ("end",)
