"""The device's sampler, on torch's operations, against the one that works row by row."""

import random
from types import SimpleNamespace

import pytest
import torch
from draws import CHOICES, assert_same_samples, first_draw, random_draw, sample_on, sample_on_host, tokens_of
from torch.utils._python_dispatch import TorchDispatchMode

from headway import EngineConfig, SamplingParams
from headway.engine.runner.sampler import open_sampler
from headway.sampling.sampler import Draw
from headway.sampling.sequence import SampledSequence

VOCAB_SIZE = 60


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **options or {})


def operations_for(draws, vocab_size=VOCAB_SIZE):
    """Meta tensors have no values, so reading one raises."""
    gpu = SimpleNamespace(device=torch.device("meta"), upload=lambda tensor: tensor.to("meta"))
    sampler = open_sampler(EngineConfig(), gpu, vocab_size, slots=len(draws))
    logits = torch.empty(len(draws), vocab_size, device="meta")
    with Operations() as operations:
        sampler.sample(logits, draws, logits.new_zeros(len(draws), dtype=torch.int64))
    return operations.names


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_any_mix_of_parameters_gives_the_tokens_of_the_row_sampler(gpu, rows):
    rng = random.Random(rows)
    torch.manual_seed(rows)
    for _ in range(40):
        logits, draws = torch.randn(rows, VOCAB_SIZE) * 2, [random_draw(rng, VOCAB_SIZE) for _ in range(rows)]
        assert_same_samples(sample_on(gpu, logits, draws), sample_on_host(logits, draws))


@pytest.mark.parametrize("other", [{}, {"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_ties_at_a_cut_pass_however_deep_the_other_rows_cut(gpu, other):
    logits = (torch.randn(60, 2000, generator=torch.Generator().manual_seed(0)) * 1.5).round()
    styles = [{"top_k": 5}, {"top_k": 9, "top_p": 0.83}, other]
    draws = [first_draw(seed, temperature=2, **styles[seed % 3]) for seed in range(60)]
    assert sample_on(gpu, logits, draws) == sample_on_host(logits, draws)


def test_a_single_candidate_is_greedy_even_where_bfloat16_logits_tie(gpu):
    logits = torch.randn(128_256, generator=torch.Generator().manual_seed(0)).bfloat16().repeat(12, 1)
    logits[:, [70_000, 128_255]] = 30

    def chosen(**settings):
        draws = [first_draw(seed, **settings) for seed in range(12)]
        samples = sample_on(gpu, logits, draws)
        assert samples == sample_on_host(logits, draws)
        return set(tokens_of(samples))

    assert chosen(top_k=1) == chosen(top_p=0) == {70_000}
    assert chosen(top_k=2) == {70_000, 128_255}


def test_broken_row_gives_a_valid_token_and_spares_the_others(gpu):
    logits = torch.tensor([[torch.nan] * 3, [0, torch.inf, 0], [-torch.inf] * 3, [0, 0, 99]])
    *broken, sound = tokens_of(sample_on(gpu, logits, [first_draw(top_p=0.5, logprobs=1)] * 4))
    assert set(broken) <= {0, 1, 2}
    assert sound == 2


def test_operations_neither_grow_with_the_batch_nor_read_from_the_device():
    def draws(sequences):
        params = SamplingParams(**{name: values[1] for name, values in CHOICES.items()})
        each = [SampledSequence(params, 0, 1, [3]) for _ in range(sequences)]
        drafts = [Draw(sequence, 2 + drafted, [1, 2], drafted) for sequence in each for drafted in range(2)]
        return [*drafts, Draw(SampledSequence(params, 0, 1), 2, [1, 2], allowed=bytes(8))]

    assert operations_for(draws(2)) == operations_for(draws(50)) != []


def test_only_top_p_without_top_k_sorts_the_vocabulary():
    draws = [first_draw(top_k=20, top_p=0.8), first_draw(), first_draw(temperature=0, top_p=0.5)]
    assert "sort" not in operations_for(draws, 128_256)
    assert "sort" in operations_for([*draws, first_draw(top_p=0.8)], 128_256)
