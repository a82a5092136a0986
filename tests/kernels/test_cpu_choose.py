"""The compiled choice of tokens against the rule in numpy, which sorts."""

import random

import numpy as np
import pytest

from headway.sampling.sampler import GREEDY, RowParams, choose_rows
from headway.sampling.sequence import NEGLIGIBLE
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import usable_builds


@pytest.fixture(params=usable_builds())
def choose(request):
    return CpuBackend(request.param, threads=2).choose


def random_choices(count):
    rng = random.Random(0)
    options = (
        [0, 1e-5, 0.3, 0.8, 1, 5, 1e20],
        [NEGLIGIBLE] * 3 + [0.02, 1],
        [0, 0, -1, 2, 40, 2**62],
        [1, 0.95, 0.47, 1e-9],
    )
    return np.array([RowParams(*map(rng.choice, options), rng.random()) for _ in range(count)], np.float64)


SHAPES = {
    "spread": lambda logits: 4 * logits,
    "flat": lambda logits: logits / 100,
    "tied": lambda logits: np.round(logits * 2),
    "all equal": lambda logits: logits * 0,
    "banned": lambda logits: np.where(logits < -1, -np.inf, logits),
    "penalised": lambda logits: np.where(logits < -1, 1e20 * logits, logits),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_chooses_what_the_rule_does(choose, shape):
    for size in (1, 15, 257, 1000):
        logits = SHAPES[shape](np.random.default_rng(size).standard_normal((200, size), np.float32))
        choices = random_choices(len(logits))
        assert choose(logits, choices) == choose_rows(logits, choices)


def test_the_ends_of_the_random_range_give_tokens_that_were_kept(choose):
    logits = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    choices = np.array([RowParams(1, NEGLIGIBLE, 50, 0.9, uniform) for uniform in (0, 1 - 2**-53)])
    assert choose(logits, choices) == choose_rows(logits, choices)


def test_greedy_takes_the_first_of_equals(choose):
    logits = np.zeros((1, 100), np.float32)
    logits[0, [37, 38, 99]] = 1
    assert choose(logits, np.array([GREEDY], np.float64)) == [37]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -3e38])
@pytest.mark.parametrize("share", [0.01, 0.5, 1])
def test_broken_logits_still_give_a_token(choose, value, share):
    rng = np.random.default_rng(0)
    logits = np.where(rng.random((100, 300)) < share, np.float32(value), rng.standard_normal((100, 300), np.float32))
    assert set(choose(logits, random_choices(100))) <= set(range(300))
