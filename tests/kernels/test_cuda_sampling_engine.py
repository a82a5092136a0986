"""The sampler's kernels in a whole engine, whose model runs on the CPU kernels, which are exact in any batch."""

import dataclasses
import random

import msgspec
import pytest
from draws import assert_same_samples
from traffic import random_requests

from headway import EngineConfig
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu


def samples_and_scores(core, requests):
    for request in requests:
        core.add(request)
    samples = {request.request_id: [] for request in requests}
    while core.has_work:
        for token in core.step().tokens:
            samples[token.request_id] += (*token.prompt_scores, token.sample)
    return [sample for own in samples.values() for sample in own]


def test_deterministic_takes_samples_and_prompt_logprobs_from_the_kernels(gpu, tiny_model, monkeypatch):
    if not isinstance(gpu, InterpretedGpu):
        pytest.skip("The CPU kernels can't feed a real GPU")
    from headway_kernels.cuda import logprobs

    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    scored, score_table = [], logprobs.score_table
    monkeypatch.setattr(logprobs, "score_table", lambda *inputs: scored.append(len(inputs[0])) or score_table(*inputs))
    requests = [
        msgspec.structs.replace(
            each, max_length=each.prompt_length + 4, params=dataclasses.replace(each.params, prompt_logprobs=1)
        )
        for each in random_requests(random.Random(0), 3, longest_prompt=5)
    ]
    plain, _ = load_core(EngineConfig(tiny_model, device="cuda"), overlap=False)
    deterministic, _ = load_core(EngineConfig(tiny_model, device="cuda", deterministic=True, max_num_seqs=2))
    scored.clear()
    actual = samples_and_scores(deterministic, requests)
    assert sum(scored) >= len(actual)
    assert_same_samples(actual, samples_and_scores(plain, requests))
