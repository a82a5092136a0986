"""What the samplers keep of a sequence from step to step, against a recount of all its tokens."""

import random
from collections import Counter

import pytest
import torch
from draws import tokens_of

from headway import EngineConfig, SamplingParams
from headway.engine.core.sampling_state import SamplingState
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.sampler import open_sampler
from headway.sampling.sampler import sample_rows
from headway.scheduling.plan import Chunk
from headway.scheduling.sequence import PLACEHOLDER

VOCAB_SIZE, SLOTS = 24, 3
SETTINGS = {
    "repetition_penalty": [0.4, 2.5],
    "frequency_penalty": [-0.3, 0.9],
    "presence_penalty": [-1.0, 1.5],
    "logit_bias": [{3: 1.5, 5: -100}, {23: 1.0}],
    "min_tokens": [3, 9],
}


class Stream:
    """A greedy request that has some output already. All have the same id."""

    def __init__(self, params, token_ids, prompt_length, stops=frozenset()):
        self.request = EngineCoreRequest(0, list(token_ids), prompt_length, 10**6, stops, params, 0, 0, 0)
        self.state, self.token_ids = SamplingState(self.request), token_ids

    @staticmethod
    def random(rng):
        settings = {name: rng.choice(values) for name, values in SETTINGS.items() if rng.random() < 0.6}
        token_ids, stops = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 9)), rng.sample(range(VOCAB_SIZE), 12)
        prompt_length = rng.choice([len(token_ids), rng.randint(1, len(token_ids))])
        return Stream(SamplingParams(temperature=0, **settings), token_ids, prompt_length, frozenset(stops))

    def draws(self, draft=(), *, overlapping=False):
        known = [*self.token_ids, PLACEHOLDER]
        if overlapping and len(self.token_ids) > len(self.request.token_ids):
            known[-2] = PLACEHOLDER
        self.state.token_ids = known
        return self.state.draws_for(Chunk(0, len(known) - 2, (known[-2], *draft), (), True, len(draft)))

    def expected(self, logits, draft):
        params, history = self.request.params, [*self.token_ids, *draft]
        output = Counter(history[self.request.prompt_length :])

        def score(token_id):
            value = logits[token_id] + params.logit_bias.get(token_id, 0)
            if token_id in history:
                value = value / params.repetition_penalty if value > 0 else value * params.repetition_penalty
            if token_id in self.request.stop_token_ids and output.total() < params.min_tokens:
                return -torch.inf
            return value - output[token_id] * params.frequency_penalty - (token_id in output) * params.presence_penalty

        return max(range(VOCAB_SIZE), key=score)


def open_any_sampler(kind, gpu):
    if kind == "cpu":
        return lambda logits, draws, last: tokens_of(sample_rows(logits.numpy().copy(), draws, last))
    sampler = open_sampler(EngineConfig(deterministic=kind == "kernels"), gpu, VOCAB_SIZE, SLOTS)
    return lambda logits, draws, last: sampler.sample(gpu.upload(logits), draws, gpu.upload(torch.tensor(last)))[
        0
    ].tolist()


@pytest.mark.parametrize(("kind", "steps"), [("cpu", 300), ("torch", 300), ("kernels", 15)])
def test_state_survives_drafts_preemption_and_dropped_steps(gpu, kind, steps):
    rng, sample = random.Random(0), open_any_sampler(kind, gpu)
    torch.manual_seed(0)
    streams = [Stream.random(rng) for _ in range(SLOTS + 2)]
    for _ in range(steps):
        if rng.random() < 0.3:
            streams[rng.randrange(len(streams))] = Stream.random(rng)
        running = rng.sample(streams, rng.randint(1, SLOTS))
        drafts = {stream: rng.choices(range(VOCAB_SIZE), k=rng.choice([0, 0, 1, 4])) for stream in running}
        draws = [each for stream, draft in drafts.items() for each in stream.draws(draft, overlapping=not draft)]
        if rng.random() < 0.1:  # dropped between layers
            continue
        logits = torch.randn(len(draws), VOCAB_SIZE)
        last = [token_id for stream, draft in drafts.items() for token_id in (stream.token_ids[-1], *draft)]
        for row, token_id in enumerate(last):  # so that a miscount of the latest tokens shows
            logits[row : row + 3, token_id] += 1.5
        sampled = iter(zip(sample(logits, draws, last), logits.tolist(), strict=True))
        for stream, draft in drafts.items():
            own = [next(sampled) for _ in range(len(draft) + 1)]
            assert [token_id for token_id, _ in own] == [
                stream.expected(row, draft[:n]) for n, (_, row) in enumerate(own)
            ]
            if rng.random() < 0.9:  # else dropped after it was sampled, as a step with a crash's suspects can be
                accepted = rng.randint(0, len(draft))
                stream.token_ids += [*draft[:accepted], own[accepted][0]]


@pytest.mark.parametrize("kind", ["cpu", "torch"])
def test_later_steps_read_nothing_of_the_history(gpu, kind):
    sample, logits = open_any_sampler(kind, gpu), torch.ones(1, VOCAB_SIZE)
    stream = Stream(SamplingParams(temperature=0, repetition_penalty=2), [0, 1, 2], prompt_length=2)
    for expected in range(3, 9):
        assert sample(logits, stream.draws(), [expected - 1]) == [expected]
        stream.token_ids = [None] * (expected + 1)


def test_a_step_is_one_upload_whose_size_ignores_lengths_biases_and_bans(gpu, monkeypatch):
    sizes, upload = [], gpu.upload

    def uploaded_bytes(length, listed):
        biases, stops = dict.fromkeys(range(listed), 1.0), frozenset(range(listed))
        stream = Stream(
            SamplingParams(frequency_penalty=1, logit_bias=biases, min_tokens=10**5), [1] * length, 2, stops
        )
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "upload", lambda tensor: sizes.append(tensor.nbytes) or upload(tensor))
            sampler = open_sampler(EngineConfig(), gpu, VOCAB_SIZE, SLOTS)
        sizes.clear()
        for _ in range(3):
            sampler.sample(upload(torch.ones(1, VOCAB_SIZE)), stream.draws(), upload(torch.tensor([1])))
            stream.token_ids.append(1)
        return list(sizes)

    (short_first, *short_later), (long_first, *long_later) = uploaded_bytes(4, 1), uploaded_bytes(4000, 20)
    assert short_first < long_first
    assert short_later == long_later
    assert len(long_later) == 2
