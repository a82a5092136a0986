"""The sampler's Triton kernels against the row sampler: under the interpreter, or with --gpu on a GPU."""

import random

import numpy as np
import pytest
import torch
from draws import assert_same_samples, first_draw, random_draw, sample_on, sample_on_host, tokens_of

from headway import EngineConfig
from headway.engine.runner.base import read_scores, score_table
from headway.engine.runner.sampler import open_sampler
from headway.sampling import batched, sampler

KERNELS = {"gpu_preview": "sampler"}
LLAMA_VOCAB_SIZE = 128_256
CUTS = [{"top_k": 20, "top_p": 0.8}, {"top_p": 0.9}, {"top_k": 300, "min_p": 0.01}, {}]


@pytest.fixture
def dtype(gpu_dtype):
    torch.manual_seed(0)
    return getattr(torch, gpu_dtype)


@pytest.fixture
def scale(request):
    """A GPU can try many more rows than the interpreter."""
    return 20 if request.config.getoption("--gpu") else 1


def fix_uniforms(monkeypatch, numbers):
    for module in (sampler, batched):
        monkeypatch.setattr(module, "uniforms", lambda _: np.array(numbers))


def test_any_mix_of_parameters_gives_the_samples_of_the_row_sampler(gpu, dtype, scale):
    rng, rows, vocab_size = random.Random(0), 24 * scale, 301
    logits, draws = (torch.randn(rows, vocab_size) * 2).to(dtype), [random_draw(rng, vocab_size) for _ in range(rows)]
    logits[:, :12] += 3  # the tokens that have penalties
    assert_same_samples(sample_on(gpu, logits, draws, **KERNELS), sample_on_host(logits, draws))


@pytest.mark.parametrize(
    ("settings", "lowest_kept"),
    [
        ({"top_k": 3}, 2),
        ({"top_k": 4}, 1),
        ({"top_k": 6, "top_p": 0.5}, 2),
        ({"top_k": 4, "top_p": 0.7}, 1),  # the ties at the k-th place count towards the total
        ({"min_p": 0.3}, 2),
        ({"temperature": 1e300, "top_k": 6, "top_p": 0.5}, 2),  # exactly half
    ],
    ids=str,
)
def test_cut_keeps_its_ties_and_nothing_below(gpu, dtype, monkeypatch, settings, lowest_kept):
    logits = torch.full((2, 2100), -30, dtype=dtype)
    logits[:, [0, 130, 140, 900, 1000, 1500, 2050, 2060, 2099]] = torch.tensor([0, 1, 2, 3, 1, 2, 1, 0, 0], dtype=dtype)
    if "min_p" not in settings:
        settings = {"temperature": 2} | settings
    kept = (logits[0] >= lowest_kept).nonzero()[:, 0].tolist()
    fix_uniforms(monkeypatch, [0, 1 - 2**-53])
    draws = [first_draw(**settings)] * 2
    assert tokens_of(sample_on(gpu, logits, draws, **KERNELS)) == [kept[0], kept[-1]]
    assert tokens_of(sample_on_host(logits, draws)) == [kept[0], kept[-1]]


@pytest.mark.parametrize("spread", [0.5, 4], ids=["flat", "peaked"])
def test_whole_vocabulary_gives_the_row_sampler_s_token_but_for_rounding(gpu, dtype, scale, monkeypatch, spread):
    draws = [first_draw(seed, temperature=0.7, **CUTS[seed % 4]) for seed in range(2 if scale == 1 else 2 * scale)]
    logits = (torch.randn(len(draws), LLAMA_VOCAB_SIZE) * spread).to(dtype)
    numbers, actual = sampler.uniforms(draws), tokens_of(sample_on(gpu, logits, draws, **KERNELS))
    nearby = []
    for shift in (-1e-6, 0, 1e-6):
        fix_uniforms(monkeypatch, numbers + shift)
        nearby.append(tokens_of(sample_on_host(logits, draws)))
    assert [token_id for token_id, *allowed in zip(actual, *nearby, strict=True) if token_id not in allowed] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_row_gives_a_valid_token_and_spares_the_others(gpu, dtype):
    rows = [[torch.nan] * 3, [0, torch.nan, 1], [0, torch.inf, 0], [-torch.inf] * 3, [1, 2, 3], [-torch.inf, 0, 99]]
    draws = [first_draw(top_k=2, top_p=0.5, logprobs=20)] * 6
    draws[4] = sampler.Draw(draws[4].sequence, 1, [0], allowed=bytes(1))
    samples = sample_on(gpu, torch.tensor(rows, dtype=dtype), draws, **KERNELS)
    assert tokens_of(samples) == [0, 1, 1, 0, 0, 2]
    assert all(sorted(dict(each.top_logprobs)) == [0, 1, 2] for each in samples)


@pytest.mark.parametrize("penalty", [1e300, 1e-300])
def test_extreme_penalty_gives_the_token_of_the_row_sampler(gpu, dtype, penalty):
    logits = (torch.randn(2, 40) * 1000).to(dtype)
    settings = {"prompt": range(0, 40, 2), "repetition_penalty": penalty, "top_k": 35, "top_p": 0.6}
    draws = [first_draw(temperature=temperature, **settings) for temperature in (1e-5, 1e300)]
    assert sample_on(gpu, logits, draws, **KERNELS) == sample_on_host(logits, draws)


def test_deterministic_sample_has_the_same_bits_alone_and_in_any_batch(gpu, dtype, scale):
    rows, vocab_size = 3 * scale, 50_257 if scale > 1 else 501  # odd, so that each row is aligned differently
    logits = (torch.randn(rows, vocab_size) * 8).round().div(4).to(dtype)
    draws = [first_draw(row, repetition_penalty=1.1, logprobs=2 + row % 3 * 3, **CUTS[row % 4]) for row in range(rows)]
    alone = [sample_on(gpu, logits[row, None], [draws[row]], deterministic=True)[0] for row in range(rows)]
    assert sample_on(gpu, logits, draws, deterministic=True) == alone
    for ours, theirs in zip(alone, sample_on_host(logits, draws), strict=True):
        assert list(dict(ours.top_logprobs)) == list(dict(theirs.top_logprobs))  # ties go to the lowest id


@pytest.mark.parametrize(("vocab_size", "alternatives"), [(5, 20), (9000, 0), (20_001, 4)])
def test_prompt_logprobs_match_torch_s(gpu, dtype, vocab_size, alternatives):
    logits, token_ids = (torch.randn(3, vocab_size) * 3).to(dtype), torch.tensor([[0], [3], [vocab_size - 1]])
    kernels = open_sampler(EngineConfig(**KERNELS), gpu, vocab_size, slots=1)
    actual = read_scores(kernels.score_table(gpu.upload(logits), gpu.upload(token_ids), alternatives).cpu())
    expected = read_scores(score_table(logits, token_ids, alternatives))
    for ours, theirs, row in zip(actual, expected, logits, strict=True):
        assert (ours.token_id, ours.rank) == (theirs.token_id, theirs.rank)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        top = dict(ours.top_logprobs)
        assert list(top) == row.argsort(descending=True, stable=True)[:alternatives].tolist()
        assert list(top.values()) == pytest.approx([logprob for _, logprob in theirs.top_logprobs], abs=1e-5)
