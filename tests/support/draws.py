"""Random draws, and ways to run them through the samplers."""

import msgspec
import pytest
import torch

from headway import EngineConfig, SamplingParams
from headway.engine.runner.sampler import open_sampler
from headway.sampling.batched import read_samples
from headway.sampling.sampler import Draw, sample_rows
from headway.sampling.sequence import SampledSequence
from headway.scheduling.sequence import PLACEHOLDER

CHOICES = {
    "temperature": [0, 0.7, 2.0, 1e300],
    "top_p": [0, 0.47, 0.93, 1e-9],
    "top_k": [-1, 7, 1, 1000],
    "min_p": [0.05, 0.6],
    "presence_penalty": [-1.0, 1.5],
    "frequency_penalty": [-0.4, 0.8],
    "repetition_penalty": [0.7, 1.6],
    "logit_bias": [{3: 4.0, 5: -100}, {59: 2.5}],
    "logprobs": [0, 3, 20],
    "min_tokens": [2, 30],
}


def first_draw(seed=0, prompt=(0,), **settings):
    return Draw(SampledSequence(SamplingParams(**settings), seed, len(prompt)), len(prompt), prompt)


def random_draw(rng, vocab_size):
    params = SamplingParams(**{name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.4})
    history, stops = rng.choices(range(12), k=rng.randint(1, 15)), rng.sample(range(vocab_size), vocab_size // 2)
    sequence = SampledSequence(params, rng.getrandbits(64), rng.randint(1, len(history)), stops)
    return Draw(sequence, len(history), history, allowed=rng.choice([None, None, rng.randbytes(vocab_size // 8 + 3)]))


def sample_on_host(logits, draws):
    return sample_rows(logits.float().numpy().copy(), draws, [draw.history[-1] for draw in draws])


def sample_on(gpu, logits, draws, **flags):
    """With a new sampler. The host doesn't know the last tokens of the outputs, as when steps overlap."""
    sampler = open_sampler(EngineConfig(**flags), gpu, logits.shape[1], slots=len(draws))
    last = torch.tensor([draw.history[-1] for draw in draws])
    blind = [
        msgspec.structs.replace(draw, history=[*draw.history[:-1], PLACEHOLDER])
        if draw.position > draw.sequence.prompt_length
        else draw
        for draw in draws
    ]
    token_ids, table = sampler.sample(gpu.upload(logits), blind, gpu.upload(last))
    samples = read_samples(gpu.download(table)(), draws)
    assert token_ids.tolist() == tokens_of(samples)
    return samples


def tokens_of(samples):
    return [sample.token_id for sample in samples]


def assert_same_samples(actual, expected):
    assert tokens_of(actual) == tokens_of(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-5)
