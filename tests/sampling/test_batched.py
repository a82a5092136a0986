"""The device's sampler against the one that works row by row."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headway import SamplingParams
from headway.sampling.batched import BatchSampler, read_samples
from headway.sampling.sampler import Draw, has_penalties, sample_rows

VOCAB_SIZE = 60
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
}


def random_draw(rng):
    settings = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.4}
    params = SamplingParams(**settings)
    history = rng.choices(range(12), k=rng.randint(1, 15))
    prompt_length = rng.randint(1, len(history))
    draw = Draw(params, rng.getrandbits(60), len(history), prompt_length, history if has_penalties(params) else [])
    restriction = rng.choice([{}, {"banned": rng.sample(range(VOCAB_SIZE), 30)}, {"allowed": rng.randbytes(8)}])
    return replace(draw, **restriction)


def sample_on(gpu, logits, draws):
    """The host doesn't know the last tokens, as when steps overlap."""
    last = torch.tensor([draw.history[-1] if draw.history else 0 for draw in draws])
    blind = [replace(draw, history=[*draw.history[:-1], -1]) if draw.history else draw for draw in draws]
    token_ids, table = BatchSampler(gpu.upload).sample(gpu.upload(logits), blind, gpu.upload(last))
    samples = read_samples(gpu.download(table)(), draws)
    assert token_ids.tolist() == [each.token_id for each in samples]
    return samples


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_any_mix_of_parameters_gives_the_tokens_of_the_row_sampler(gpu, rows):
    rng = random.Random(rows)
    torch.manual_seed(rows)
    for _ in range(40):
        logits, draws = torch.randn(rows, VOCAB_SIZE) * 2, [random_draw(rng) for _ in range(rows)]
        on_host = sample_rows(logits.numpy().copy(), draws)
        for actual, expected in zip(sample_on(gpu, logits, draws), on_host, strict=True):
            assert actual.token_id == expected.token_id
            assert actual.logprob == pytest.approx(expected.logprob, abs=1e-5)
            assert dict(actual.top_logprobs) == pytest.approx(dict(expected.top_logprobs), abs=1e-5)


def test_a_single_candidate_is_greedy_even_where_bfloat16_logits_tie(gpu):
    logits = torch.randn(128_256, generator=torch.Generator().manual_seed(0)).bfloat16()
    logits[[70_000, 128_255]] = 30

    def chosen(**settings):
        draws = [Draw(SamplingParams(**settings), seed, 1, 1, []) for seed in range(12)]
        token_ids = [each.token_id for each in sample_on(gpu, logits.repeat(12, 1), draws)]
        assert token_ids == [each.token_id for each in sample_rows(logits.repeat(12, 1).float().numpy(), draws)]
        return set(token_ids)

    assert chosen(top_k=1) == chosen(top_p=0) == {70_000}
    assert chosen(top_k=2) == {70_000, 128_255}


def test_broken_row_gives_a_valid_token_and_spares_the_others(gpu):
    logits = torch.tensor([[torch.nan] * 3, [0, torch.inf, 0], [0, 0, 99]])
    draws = [Draw(SamplingParams(top_p=0.5, logprobs=1), 0, 1, 1, [])] * 3
    *broken, sound = sample_on(gpu, logits, draws)
    assert all(each.token_id in range(3) for each in broken)
    assert sound.token_id == 2


def test_operations_neither_grow_with_the_batch_nor_read_from_the_device():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            self.count += 1
            return operation(*arguments, **options or {})

    def operations(rows):
        params = SamplingParams(**{name: values[1] for name, values in CHOICES.items()})
        draws = [Draw(params, 0, 2, 1, [1, 2], [3], bytes(8))] * rows
        logits, last = torch.empty(rows, VOCAB_SIZE, device="meta"), torch.zeros(rows, dtype=int, device="meta")
        with Counter() as counter:  # meta tensors have no values, so reading one raises
            BatchSampler(lambda tensor: tensor.to("meta")).sample(logits, draws, last)
        return counter.count

    assert operations(2) == operations(50) > 0
