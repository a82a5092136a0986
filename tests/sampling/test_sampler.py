import hashlib

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from headway import SamplingParams
from headway.sampling.sampler import Draw, sample_rows, uniforms
from headway.sampling.sequence import SampledSequence

LOGITS = np.array([1.0, 3.0, -1.0, 2.5, 0.0, 2.0, -4.0, 0.5], np.float32)


def pick(logits=LOGITS, history=(7,), prompt_length=1, seed=0, **params):
    draw = Draw(SampledSequence(SamplingParams(**params), seed, prompt_length), len(history), history)
    return sample_rows(logits[None].copy(), [draw], [history[-1]])[0]


def transformers_probabilities(temperature=1.0, min_p=0.0, top_k=8, top_p=1.0):
    warpers = [
        logits_process.TemperatureLogitsWarper(temperature),
        logits_process.MinPLogitsWarper(min_p),
        logits_process.TopKLogitsWarper(top_k),
        logits_process.TopPLogitsWarper(top_p),
    ]
    return logits_process.LogitsProcessorList(warpers)(None, torch.tensor(LOGITS[None]))[0].softmax(0).numpy()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 2.0, "top_k": 3},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"min_p": 0.3},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 4, "top_p": 0.75},
    ],
    ids=str,
)
def test_frequencies_match_transformers_distribution(params):
    counts = np.bincount([pick(seed=seed, **params).token_id for seed in range(4000)], minlength=8)
    expected = transformers_probabilities(**params)
    assert counts / 4000 == pytest.approx(expected, abs=0.025)
    assert not counts[expected == 0].any()


def test_random_numbers_are_a_hash_of_seed_and_position():
    cases = [(seed, position) for seed in (-1, 0, 1, 2**63) for position in range(50)]
    numbers = uniforms([Draw(SampledSequence(SamplingParams(), seed, 1), position, []) for seed, position in cases])
    for (seed, position), number in zip(cases, numbers, strict=True):  # any change would change seeded answers
        hashed = hashlib.blake2b((seed % 2**64 + (position << 64)).to_bytes(16, "little"), digest_size=8)
        assert number == (int.from_bytes(hashed.digest(), "little") >> 11) / 2**53
    assert len(set(numbers)) == 200
    assert len({pick(history=[0] * length).token_id for length in range(1, 40)}) > 2


@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_tiny_temperature_is_greedy(temperature):
    assert {pick(seed=seed, temperature=temperature).token_id for seed in range(20)} == {1}


def test_top_k_holds_at_any_temperature():
    assert {pick(seed=seed, temperature=1e9, top_k=2).token_id for seed in range(40)} == {1, 3}


def test_logit_bias_forces_and_bans():
    assert pick(logit_bias={6: 100}).token_id == 6
    assert pick(temperature=0, logit_bias={1: -100}).token_id == 3


def test_repetition_penalty_counts_the_prompt_and_pushes_negative_logits_down():
    assert pick(history=[1], temperature=0, repetition_penalty=1.5).token_id == 3
    assert pick(np.float32([-1, -1.2]), history=[0], temperature=0, repetition_penalty=1.5).token_id == 1


@pytest.mark.parametrize(
    ("params", "history", "expected"),
    [
        ({"presence_penalty": 0.6}, [1], 1),
        ({"frequency_penalty": 0.6}, [1], 1),
        ({"presence_penalty": 0.6}, [0, 1], 3),
        ({"presence_penalty": 0.3}, [0, 1, 1], 1),
        ({"frequency_penalty": 0.3}, [0, 1], 1),
        ({"frequency_penalty": 0.3}, [0, 1, 1], 3),
        ({"presence_penalty": -1.5}, [0, 5], 5),
    ],
)
def test_presence_and_frequency_count_only_the_output(params, history, expected):
    assert pick(history=history, temperature=0, **params).token_id == expected


def test_logprobs_are_the_model_s_own():
    expected = torch.tensor(LOGITS).log_softmax(0).numpy()
    chosen = pick(temperature=0.5, logit_bias={6: 100}, logprobs=3)
    assert chosen.logprob == pytest.approx(expected[6])
    assert chosen.top_logprobs == tuple((index, pytest.approx(expected[index])) for index in (1, 3, 5))
    assert len(pick(logprobs=20).top_logprobs) == len(LOGITS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e300},
        {"temperature": 1e-5, "repetition_penalty": 1e300},
        {"temperature": 1e-5, "repetition_penalty": 1e-300, "top_p": 0.5},
        {"top_k": 2**62, "min_p": 1, "top_p": 1 - 1e-16},
    ],
    ids=str,
)
def test_extreme_parameters_still_give_a_token(params):
    assert pick(LOGITS * 1000, history=range(8), logprobs=2, **params).token_id in range(8)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_do_not_take_the_engine_down(value):
    assert pick(np.float32([0, value, 1]), top_p=0.5, logprobs=2).token_id in range(3)
